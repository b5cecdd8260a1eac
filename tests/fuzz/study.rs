//! All that a hostile analyst can write: deposits, manifests, descriptions and a job's text.

use std::net::Ipv4Addr;
use std::sync::LazyLock;

use teesched_bundle::broker::{
    Deposit, Guest, Policy, Reply, Request, Start, Subject, deposit_statement,
};
use teesched_bundle::bytes::{Bytes, digest};
use teesched_bundle::data::{self, Description};
use teesched_bundle::keys::{Purpose, SigningKey};
use teesched_bundle::tasks::Tasks;
use teesched_common::sealed::{Header, Shown, Submitted};
use teesched_seal::broker::requests::Broker;
use teesched_seal::broker::review::shown;
use teesched_seal::broker::rules::{self, ANYONE, Emulated};
use teesched_seal::broker::store::Store;

use crate::STATE;

static USER: LazyLock<SigningKey> = LazyLock::new(|| SigningKey::fresh().unwrap());
static BROKER: LazyLock<Broker> = LazyLock::new(|| {
    let folder = tempfile::tempdir_in(&*STATE).unwrap().keep();
    let store = Store::create(&folder, &rules::first_files(Emulated::Yes, 86400, 1)).unwrap();
    store.allow(ANYONE, "").unwrap();
    Broker::new(store)
});

pub fn texts(bytes: &[u8]) {
    assert!(shown(bytes).bytes().all(|byte| matches!(byte, b' '..=b'~' | b'\t')));
    drop(Description::parse(bytes).map(|set| set.disk.bytes()));
    drop(serde_json::from_slice::<Start>(bytes));
    let text = String::from_utf8_lossy(bytes);
    assert!(
        data::check_name(&text).is_err() || !text.contains(|c: char| c == '/' || c.is_control())
    );
    if let Ok(tasks) = Tasks::parse(&text) {
        assert_eq!(Tasks::parse(&tasks.to_string()).unwrap(), tasks);
    }
    if let Ok(header) = Header::of(Some(bytes)) {
        let job = Submitted {
            has_arguments: false,
            feeding: Vec::new(),
            shape: teesched_common::asked::lines::Shape {
                tasks: None,
                cpus_per_task: None,
                cpus: 1,
            },
            whole_node: false,
            signal: None,
            array: text.lines().last(),
            shown: Shown::default(),
            now: 0.0,
        };
        drop((header.memory_mib(), header.check(bytes, &job)));
    }
}

/// `bytes` as a whole deposit, as a job's manifest and as a set's description, each rightly signed.
/// `BROKER` and `USER` in it stand for their keys.
pub fn deposit(bytes: &[u8]) {
    let (store, nonce) = (&BROKER.store, Bytes([0; 32]));
    let text = String::from_utf8_lossy(bytes).replace("BROKER", &store.key.to_string());
    let text = text.replace("USER", &USER.public().to_string());
    let id = digest(text.as_bytes());
    let around = |subject| {
        let policy = Policy {
            manifest: id,
            measurements: Vec::new(),
            expires: std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() + 3600,
            releases: 1,
            min_tcb: None,
            allow_emulated: true,
        };
        serde_json::to_string(&Deposit { key: id.to_string(), policy, subject: Some(subject) })
            .unwrap()
    };
    let job = around(Subject::Job { name: "job".into(), manifest: text.clone() });
    let set = around(Subject::Data { description: text.clone(), guest: Guest::default() });
    for deposit in [text, job, set] {
        let signature =
            USER.sign(Purpose::Deposit, &deposit_statement(&store.key, &nonce, &deposit));
        let request = Request::Deposit { depositor: USER.public(), deposit, signature };
        let check = |reply: &Reply| {
            assert!(matches!(reply, Reply::Refused(_) | Reply::Deposited), "{reply:?}");
            Ok(())
        };
        BROKER.answer(Ipv4Addr::LOCALHOST.into(), &nonce, Ok(request), check).unwrap();
    }
    // No deposit may leave a record that the owner's commands cannot read.
    if let Some(record) = store.record(&id).unwrap() {
        record.manifest().unwrap();
        store.forget(&id).unwrap();
    }
}
