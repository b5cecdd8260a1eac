//! All that a hostile host can send to a sealed guest, to the broker and to `unseal`.

use std::io::{self, Read, Write};
use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use teesched_bundle::broker::{
    Deposit, Evidence, Greeting, MAX_REPLY_BYTES, MAX_REQUEST_BYTES, Policy, Reply, read_line,
};
use teesched_bundle::bytes::Bytes;
use teesched_bundle::envelope::{self, Fingerprint};
use teesched_bundle::job::{Job, SignedResult, Status};
use teesched_bundle::keys::{self, Identity};
use teesched_bundle::manifest::{self, Manifest};
use teesched_bundle::results::Slot;
use teesched_bundle::{archive, tls};
use teesched_protocol::sealed::{ByteBuf, FromGuest, Notice};
use teesched_seal::broker::judge::{self, Context};
use teesched_seal::broker::records::Record;
use teesched_seal::broker::requests::Broker;
use teesched_seal::broker::rules::{self, ANYONE, Emulated, Rules};
use teesched_seal::broker::server;
use teesched_seal::broker::store::Store;
use teesched_verify::guest::Endorsements;
use teesched_verify::{Expected, Standard, Verifier, input};

use crate::STATE;

const ZEROS: Bytes<32> = Bytes([0; 32]);

static KEY: LazyLock<Identity> = LazyLock::new(Identity::generate);
static ENDORSEMENTS: LazyLock<Endorsements> =
    LazyLock::new(|| Endorsements::in_folder(&STATE.join("certs")).unwrap());
/// It holds one job, whose manifest is all zeros.
static BROKER: LazyLock<Broker> = LazyLock::new(|| {
    let folder = tempfile::tempdir_in(&*STATE).unwrap().keep();
    let store = Store::create(&folder, &rules::first_files(Emulated::No, 86400, 1)).unwrap();
    store.allow(ANYONE, "").unwrap();
    let deposit = Deposit { key: keys::secret_text(&KEY), policy: policy(), subject: None };
    store.save(&Record::new(ZEROS, deposit)).unwrap();
    Broker::new(store)
});
static TLS: LazyLock<Arc<rustls::ServerConfig>> =
    LazyLock::new(|| server::tls(&BROKER.store).unwrap());
static MANIFEST: LazyLock<Manifest> = LazyLock::new(|| {
    let sample = include_bytes!("../sealed/data/bundle-1/manifest.json");
    Manifest { format: manifest::FORMAT, ..Manifest::parse(sample).unwrap() }
});
/// A genuine payload.
static PAYLOAD: LazyLock<(Vec<u8>, Fingerprint)> = LazyLock::new(|| {
    let (mut file, source) = (Vec::new(), STATE.join("teesched.toml"));
    let items = archive::list(Path::new("script"), &source, false);
    let fingerprint = envelope::seal(&mut file, &KEY.to_public(), &0, items).unwrap();
    (file, fingerprint)
});

fn policy() -> Policy {
    Policy {
        manifest: ZEROS,
        measurements: vec!["00".repeat(48)],
        expires: u64::MAX,
        releases: 1,
        min_tcb: Some(vec![0; 4]),
        allow_emulated: false,
    }
}

/// A peer that says these bytes, whatever it is told.
struct Peer<'a>(&'a [u8]);

impl Read for Peer<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.0.read(bytes)
    }
}

impl Write for Peer<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The serial port's frames, and each message that they or TLS carry to the guest or to `unseal`.
pub fn messages(bytes: &[u8]) {
    drop(teesched_protocol::receive::<ByteBuf>(bytes));
    drop(teesched_protocol::receive::<FromGuest>(bytes));
    assert!(bytes.iter().all(|&byte| u8::from(Notice::from(byte)) == byte));
    drop(Slot::of(Path::new(&*String::from_utf8_lossy(bytes))).map(|slot| slot.result(&STATE)));
    drop(Manifest::parse(bytes));
    drop(read_line::<Greeting>(bytes, MAX_REPLY_BYTES));
    drop(read_line::<Reply>(bytes, MAX_REPLY_BYTES));
    assert!(keys::unwrap(bytes, &KEY).is_err());
    assert!(SignedResult::check(bytes, &MANIFEST, &ZEROS, Some(1)).is_err());
}

/// The same bytes go to both ends.
pub fn handshake(bytes: &[u8]) {
    assert!(tls::Call::start(Peer(bytes), &[BROKER.store.key]).is_err());
    assert!(
        server::converse(&BROKER, TLS.clone(), Ipv4Addr::LOCALHOST.into(), Peer(bytes)).is_err()
    );
}

/// `bytes` as a mask over a genuine payload, and then as what is inside one.
pub fn payload(bytes: &[u8]) {
    let folder = || tempfile::tempdir_in(&*STATE).unwrap();
    let (genuine, fingerprint) = &*PAYLOAD;
    let mut file = genuine.clone();
    file.iter_mut().rev().zip(bytes).for_each(|(byte, mask)| *byte ^= mask);
    let opened = envelope::open::<u8>(&*file, fingerprint, &KEY, folder().path());
    assert_eq!(opened.is_ok(), file == *genuine);
    assert!(envelope::note::<u8>(&*file, fingerprint, &KEY).is_ok() || file != *genuine);

    drop(serde_json::from_slice::<Job>(bytes));
    drop(archive::note::<Status>(bytes));
    let parent = folder();
    let inner = tempfile::tempdir_in(&parent).unwrap();
    let note = archive::unpack::<serde_json::Value>(bytes, inner.path());
    let job = note.ok().and_then(|note| serde_json::from_value::<Job>(note).ok());
    assert!(
        !job.is_some_and(|job| job.is_all_of(inner.path()))
            || inner.path().read_dir().unwrap().count() == 2
    );
    assert_eq!(parent.path().read_dir().unwrap().count(), 1);
}

pub fn request(bytes: &[u8]) {
    let Ok(request) = read_line(bytes, MAX_REQUEST_BYTES) else { return };
    let check = |reply: &Reply| {
        assert!(matches!(reply, Reply::Refused(_) | Reply::Welcome { .. }), "{reply:?}");
        Ok(())
    };
    BROKER.answer(Ipv4Addr::LOCALHOST.into(), &ZEROS, Ok(request), check).unwrap();
}

/// A quote; an SEV-SNP report, and then the host's table of certificates; or any file for `verify`,
/// such as a receipt with a broker's release, or a revocation list.
pub fn evidence(bytes: &[u8]) {
    let standard = Standard { now: 1_750_414_563, ..BROKER.standard.clone() };
    let file = tempfile::NamedTempFile::new_in(&*STATE).unwrap();
    std::fs::write(&file, bytes).unwrap();
    let mut verifier = Verifier {
        certificates: input::certificates_in(&STATE.join("certs")).unwrap(),
        collateral: None,
        expected: Expected::default(),
        standard: standard.clone(),
        strict: false,
    };
    // Some of the seeds are genuine reports, but none is a job's.
    let found = verifier.verify(&[file.path().into()]).unwrap_or_default();
    assert!(!found.iter().any(|result| result.verified && result.subject.starts_with("job")));

    let (endorsements, rules) = (&*ENDORSEMENTS, &Rules::default());
    let context = Context {
        endorsements,
        rules,
        standard,
        launch_data: ZEROS,
        report_data: [0; 64],
        owners_measurements: Vec::new(),
        is_earlier: false,
    };
    for (report, table) in
        [Some((bytes, &[][..])), bytes.split_at_checked(0x4a0)].into_iter().flatten()
    {
        let evidence = Evidence::Hardware { report: report.into(), certificates: table.into() };
        assert!(!judge::verdict(&policy(), &evidence, &context).faults.is_empty());
    }
}
