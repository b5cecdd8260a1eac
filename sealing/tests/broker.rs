//! The real broker on loopback, called by a guest that is honest or not.

use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use nix::fcntl::{Flock, FlockArg};
use serde_json::Value;
use teesched_bundle::broker::{
    Deposit, EMULATED_MEASUREMENT, Evidence, Nonce, Policy, Reply, Request, deposit_statement,
    report_data,
};
use teesched_bundle::bytes::{Bytes, Digest};
use teesched_bundle::keys::{self, Identity, PublicKey, Purpose, SigningKey};
use teesched_bundle::tls::{self, Call, Fault};
use teesched_seal::broker::rules::{self, Emulated};
use teesched_seal::broker::store::Store;
use tempfile::TempDir;

struct Server {
    child: Child,
    address: String,
    key: PublicKey,
}

impl Drop for Server {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

fn serve(folder: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_teesched-seal"));
    command.args(["broker", "serve", "--listen=127.0.0.1:0"]).arg(folder);
    command
}

impl Server {
    fn start(folder: &Path) -> Self {
        let mut child = serve(folder).stdout(Stdio::piped()).spawn().unwrap();
        let line = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let (address, key) = line.strip_prefix("serving tls://").unwrap().split_once('/').unwrap();
        Self { child, address: address.into(), key: key.parse().unwrap() }
    }

    fn try_call(&self) -> Result<Call<TcpStream>, Fault> {
        Call::start(tls::dial(&self.address)?, &[self.key])
    }

    fn call(&self) -> Call<TcpStream> {
        self.try_call().unwrap()
    }

    /// Asks as the guest does, with what `evidence` makes of the nonce and the guest's key.
    fn ask(
        &self,
        job: Digest,
        evidence: impl FnOnce(&Nonce, &str) -> Evidence,
    ) -> Result<String, String> {
        let (call, own) = (self.try_call().map_err(|e| e.to_string())?, Identity::generate());
        let recipient = own.to_public().to_string();
        let evidence = evidence(&call.nonce, &recipient);
        match call
            .ask(&Request::Release { manifest: job, recipient, evidence, job: None, run: None })
            .map_err(|e| e.to_string())?
        {
            Reply::Released(wrapped) => Ok(keys::unwrap(&wrapped, &own).unwrap()),
            Reply::Refused(why) | Reply::Unavailable(why) => Err(why),
            other => panic!("{other:?}"),
        }
    }

    fn release(&self, job: Digest) -> Result<String, String> {
        self.ask(job, |nonce, recipient| honest(job, nonce, recipient))
    }
}

fn honest(job: Digest, nonce: &Nonce, recipient: &str) -> Evidence {
    let (measurement, report_data) =
        (Bytes(EMULATED_MEASUREMENT), report_data(nonce, &job, None, None, recipient));
    Evidence::Emulated { debug: false, measurement, launch_data: job, report_data }
}

fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs()
}

fn job() -> Deposit {
    let policy = Policy {
        manifest: Digest::random().unwrap(),
        measurements: Vec::new(),
        expires: now() + 3600,
        releases: 1,
        min_tcb: None,
        allow_emulated: true,
    };
    Deposit { key: keys::secret_text(&Identity::generate()), policy, subject: None }
}

fn signed(by: &SigningKey, call: &Call<TcpStream>, job: &Deposit) -> Request {
    let deposit = serde_json::to_string(job).unwrap();
    let signature = by.sign(Purpose::Deposit, &deposit_statement(&call.key, &call.nonce, &deposit));
    Request::Deposit { depositor: by.public(), deposit, signature }
}

struct Broker {
    server: Server,
    folder: TempDir,
    user: SigningKey,
}

impl Broker {
    fn new() -> Self {
        let (folder, user) = (TempDir::new().unwrap(), SigningKey::fresh().unwrap());
        let rules = rules::first_files(Emulated::Yes, 86400, 40);
        Store::create(folder.path(), &rules)
            .unwrap()
            .allow(&user.public().to_string(), "analyst")
            .unwrap();
        Self { server: Server::start(folder.path()), folder, user }
    }

    fn offer(&self, job: &Deposit) -> Reply {
        let call = self.server.call();
        let request = signed(&self.user, &call, job);
        call.ask(&request).unwrap()
    }

    /// Returns the job's manifest and key.
    fn deposit(&self, change: impl FnOnce(&mut Policy)) -> (Digest, String) {
        let mut job = job();
        change(&mut job.policy);
        assert!(matches!(self.offer(&job), Reply::Deposited));
        (job.policy.manifest, job.key)
    }

    fn after_a_kill(self) -> Self {
        let Self { server, folder, user } = self;
        drop(server);
        Self { server: Server::start(folder.path()), folder, user }
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.folder.path().join(name)).unwrap()
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.folder.path().join(name), text).unwrap();
    }

    fn logged(&self, event: &str) -> Vec<Value> {
        let log = self.read("log.jsonl");
        let entries = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        entries.filter(|entry| entry["event"] == event).collect()
    }
}

#[track_caller]
fn assert_refused(reply: &Reply, words: &str) {
    assert!(matches!(reply, Reply::Refused(why) if why.contains(words)), "{reply:?}");
}

#[track_caller]
fn assert_fails(outcome: Result<String, String>, check: &str) {
    let why = outcome.unwrap_err();
    assert!(why.starts_with(check) && !why.contains(". "), "{why}");
}

#[test]
fn a_dishonest_report_gets_no_key_spends_nothing_and_is_logged() {
    let broker = Broker::new();
    let ((job, key), (other, _)) = (broker.deposit(|_| {}), broker.deposit(|_| {}));
    let (server, zeros) = (&broker.server, EMULATED_MEASUREMENT);
    let claim = |debug, measurement, launch_data| {
        server.ask(job, |nonce, recipient| Evidence::Emulated {
            debug,
            measurement: Bytes(measurement),
            launch_data,
            report_data: report_data(nonce, &job, None, None, recipient),
        })
    };
    assert_fails(claim(true, zeros, job), "debug:");
    assert_fails(claim(false, [1; 48], job), "measurement:");
    assert_fails(claim(false, zeros, other), "manifest:");
    let (old, stranger) = (server.call().nonce, Identity::generate().to_public().to_string());
    assert_fails(server.ask(job, |_, recipient| honest(job, &old, recipient)), "freshness:");
    assert_fails(server.ask(job, |nonce, _| honest(job, nonce, &stranger)), "freshness:");
    let garbage = Evidence::Hardware { report: vec![7; 900], certificates: Vec::new() };
    assert_fails(server.ask(job, |_, _| garbage), "evidence:");
    assert_fails(server.release(Digest::random().unwrap()), "unknown:");

    assert_eq!(claim(false, zeros, job).as_ref(), Ok(&key));
    assert_eq!([broker.logged("refused").len(), broker.logged("released").len()], [7, 1]);
    assert_eq!(broker.logged("released")[0]["guest"], "emulated: no protection");
    assert!(!broker.read("log.jsonl").contains(&key));
}

#[test]
fn a_request_that_was_granted_cannot_be_replayed() {
    let broker = Broker::new();
    let (job, _) = broker.deposit(|policy| policy.releases = 9);
    let (call, recipient) = (broker.server.call(), Identity::generate().to_public().to_string());
    let evidence = honest(job, &call.nonce, &recipient);
    let request = Request::Release { manifest: job, recipient, evidence, job: None, run: None };
    assert!(matches!(call.ask(&request).unwrap(), Reply::Released(_)));
    assert_refused(&broker.server.call().ask(&request).unwrap(), "freshness:");
}

#[test]
fn an_emulated_guest_needs_the_users_consent() {
    let broker = Broker::new();
    let (job, _) = broker.deposit(|policy| policy.allow_emulated = false);
    assert_fails(broker.server.release(job), "emulated:");
}

#[test]
fn a_kill_loses_no_key_and_resets_no_count() {
    let mut broker = Broker::new();
    let (job, key) = broker.deposit(|policy| policy.releases = 2);
    for _ in 0..2 {
        broker = broker.after_a_kill();
        assert_eq!(broker.server.release(job).as_ref(), Ok(&key));
    }
    broker = broker.after_a_kill();
    assert_fails(broker.server.release(job), "spent:");
    assert!(!broker.read(&format!("jobs/{job}.json")).contains(&key));
    let mut again = self::job();
    again.policy.manifest = job;
    assert_refused(&broker.offer(&again), "deposited before");
}

#[test]
fn guests_that_race_each_other_and_a_kill_get_no_more_than_the_policy_allows() {
    let mut broker = Broker::new();
    let (job, _) = broker.deposit(|policy| policy.releases = 40);
    let mut granted = 0;
    for delay_ms in 0..12 {
        let server = &broker.server;
        granted += thread::scope(|scope| {
            let guests = [(); 8].map(|()| scope.spawn(|| server.release(job).is_ok()));
            thread::sleep(Duration::from_millis(3 * delay_ms));
            let pid = nix::unistd::Pid::from_raw(server.child.id() as i32);
            nix::sys::signal::kill(pid, nix::sys::signal::SIGKILL).unwrap();
            guests.map(|guest| usize::from(guest.join().unwrap())).iter().sum::<usize>()
        });
        broker = broker.after_a_kill();
    }
    granted += (0..41).filter(|_| broker.server.release(job).is_ok()).count();
    assert_fails(broker.server.release(job), "spent:");
    let mut numbers: Vec<_> =
        broker.logged("released").iter().map(|e| e["release"].as_u64()).collect();
    let logged = numbers.len();
    numbers.sort_unstable();
    numbers.dedup();
    assert!(0 < granted && granted <= logged && logged <= 40 && numbers.len() == logged);
}

#[test]
fn an_expired_key_is_refused_and_erased() {
    let broker = Broker::new();
    let expires = now() + 3;
    let (job, key) = broker.deposit(|policy| policy.expires = expires);
    while now() < expires {
        thread::sleep(Duration::from_millis(100));
    }
    assert_fails(broker.server.release(job), "expired:");
    let broker = broker.after_a_kill();
    assert!((0..600).any(|_| {
        thread::sleep(Duration::from_millis(50));
        !broker.read(&format!("jobs/{job}.json")).contains(&key)
    }));
}

#[test]
fn only_a_listed_key_may_deposit_and_only_once_for_each_signature() {
    let (broker, stranger) = (Broker::new(), SigningKey::fresh().unwrap());
    let call = broker.server.call();
    let request = signed(&stranger, &call, &job());
    assert_refused(
        &call.ask(&request).unwrap(),
        &format!("broker allow DIR {}", stranger.public()),
    );

    let call = broker.server.call();
    let Request::Deposit { deposit, signature, .. } = signed(&stranger, &call, &job()) else {
        panic!()
    };
    let forged = Request::Deposit { depositor: broker.user.public(), deposit, signature };
    assert_refused(&call.ask(&forged).unwrap(), "not signed");

    let earlier = signed(&broker.user, &broker.server.call(), &job());
    assert_refused(&broker.server.call().ask(&earlier).unwrap(), "not signed");
    assert!(broker.logged("deposited").is_empty());
}

#[test]
fn an_impostor_is_told_nothing() {
    let (genuine, impostor) = (Broker::new(), Broker::new());
    let call = Call::start(tls::dial(&impostor.server.address).unwrap(), &[genuine.server.key]);
    assert!(matches!(call, Err(Fault::Impostor)));
}

#[test]
fn nothing_is_released_or_spent_unless_it_is_logged() {
    let broker = Broker::new();
    let ((job, key), unlogged) = (broker.deposit(|_| {}), self::job());
    let log = broker.folder.path().join("log.jsonl");
    fs::remove_file(&log).and_then(|()| fs::create_dir(&log)).unwrap();
    assert!(broker.server.release(job).unwrap_err().contains("cannot use its own files"));
    assert!(matches!(broker.offer(&unlogged), Reply::Unavailable(_)));
    fs::remove_dir(&log).unwrap();
    assert_fails(broker.server.release(unlogged.policy.manifest), "unknown:");

    broker.write("log.jsonl", r#"{"event":"torn"#);
    assert_eq!(broker.server.release(job), Ok(key));
    let next: Value =
        serde_json::from_str(broker.read("log.jsonl").lines().nth(1).unwrap()).unwrap();
    assert_eq!([&next["event"], &next["name"]], ["released", "analyst"]);
}

/// Hangs up as soon as it has asked, while the broker cannot yet answer.
struct Impatient(TcpStream, Arc<AtomicBool>);

impl Read for Impatient {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        if self.1.load(Ordering::Relaxed) { Ok(0) } else { self.0.read(bytes) }
    }
}

impl Write for Impatient {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn a_guest_that_has_hung_up_spends_nothing() {
    let broker = Broker::new();
    let ((job, key), leaves) = (broker.deposit(|_| {}), Arc::<AtomicBool>::default());
    let socket = Impatient(tls::dial(&broker.server.address).unwrap(), leaves.clone());
    let call = Call::start(socket, &[broker.server.key]).unwrap();
    let log = fs::File::open(broker.folder.path().join("log.jsonl")).unwrap();
    let held = Flock::lock(log, FlockArg::LockExclusive).unwrap();
    leaves.store(true, Ordering::Relaxed);
    let recipient = Identity::generate().to_public().to_string();
    let evidence = honest(job, &call.nonce, &recipient);
    assert!(
        call.ask(&Request::Release { manifest: job, recipient, evidence, job: None, run: None })
            .is_err()
    );
    drop(held);
    assert!((0..600).any(|_| {
        thread::sleep(Duration::from_millis(50));
        broker.read("log.jsonl").contains("unsent")
    }));
    assert_eq!(broker.server.release(job), Ok(key));
}

#[test]
fn the_owners_limits_and_depositors_hold_at_deposit_and_at_release() {
    let broker = Broker::new();
    let (job, key) = broker.deposit(|policy| policy.releases = 3);
    assert!(broker.server.release(job).is_ok());
    let record = format!("jobs/{job}.json");
    let mut aged: Value = serde_json::from_str(&broker.read(&record)).unwrap();
    aged["deposited"] = (now() - 120).into();
    broker.write(&record, &aged.to_string());
    for (limits, option, check) in [
        ("", "--allow-emulated", "emulated:"),
        ("emulated earlier", "--allow-emulated", "emulated:"),
        ("emulated yes\nreleases 1", "--releases 1", "spent:"),
        ("emulated yes\nexpires 1", "--expires 0-00:01", "expired:"),
    ] {
        broker.write("limits", limits);
        let mut greedy = self::job();
        (greedy.policy.releases, greedy.policy.expires) = (2, now() + 86400);
        assert_refused(&broker.offer(&greedy), option);
        assert_fails(broker.server.release(job), check);
    }
    broker.write("limits", "emulated yes");
    assert_eq!(broker.server.release(job), Ok(key));
    broker.write("depositors", "");
    assert_fails(broker.server.release(job), "depositor:");
}

#[test]
fn size_and_connections_are_limited() {
    let broker = Broker::new();
    let (job, key) = broker.deposit(|_| {});
    let huge = Evidence::Hardware { report: vec![0; 64 << 10], certificates: Vec::new() };
    assert!(broker.server.ask(job, |_, _| huge).is_err());
    assert!(broker.logged("refused")[0]["reason"].as_str().unwrap().contains("limit of 128 KiB"));

    teesched_common::process::raise_file_limit();
    let mut idle: Vec<_> = (0..1025).map(|_| tls::dial(&broker.server.address).unwrap()).collect();
    assert_eq!(idle[1024].read(&mut [0]).unwrap(), 0);
    idle.clear();
    let retry = |_| {
        thread::sleep(Duration::from_millis(200));
        broker.server.release(job).ok()
    };
    assert_eq!((0..100).find_map(retry), Some(key));
    assert_eq!(broker.logged("throttled").len(), 1);
}

#[test]
fn one_directory_has_one_server() {
    let broker = Broker::new();
    let second = serve(broker.folder.path()).output().unwrap();
    assert!(String::from_utf8_lossy(&second.stderr).contains("another broker serves"));
}

/// A copy of a sample, which has one job. That was deposited with two releases, and has had one.
fn sample(name: &str) -> (Broker, Digest) {
    let (data, folder) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data"), TempDir::new().unwrap());
    let copy = Command::new("cp").arg("-rT").arg(data.join(name)).arg(folder.path()).status();
    assert!(copy.unwrap().success());
    let (store, user) = (Store::open(folder.path()).unwrap(), SigningKey::fresh().unwrap());
    store.allow(&user.public().to_string(), "").unwrap();
    (Broker { server: Server::start(folder.path()), folder, user }, store.ids().next().unwrap())
}

#[test]
fn a_directory_of_each_version_still_serves() {
    for name in ["broker-1", "broker-2"] {
        let (broker, job) = sample(name);
        assert!(broker.server.release(job).is_ok());
        assert_fails(broker.server.release(job), "spent:");
    }
}

#[test]
fn an_upgraded_broker_is_no_broker_for_trials() {
    let (broker, old) = sample("broker-1");
    assert_eq!(broker.logged("upgraded")[0]["emulated_jobs"][0], old.to_string());
    assert_refused(&broker.offer(&job()), "--allow-emulated");
    // The old job's own time would last a century.
    let version = broker.read("format.json");
    broker.write("format.json", &format!(r#"{{"format":2,"since":{}}}"#, now() - 91 * 86400));
    let broker = broker.after_a_kill();
    assert_fails(broker.server.release(old), "expired:");
    broker.write("format.json", &version);
    broker.write("limits", "emulated = no");
    assert_fails(broker.after_a_kill().server.release(old), "emulated:");
}

#[test]
fn the_first_guests_request_is_unchanged() {
    let data = report_data(&Bytes([1; 32]), &Bytes([2; 32]), None, None, "age1");
    assert_eq!(data.to_string()[..32], *"db031d785f400dfb396dd5678b4e7340");
    let evidence = Evidence::Hardware { report: vec![], certificates: vec![] };
    let request = Request::Release {
        manifest: Bytes([0; 32]),
        recipient: String::new(),
        evidence,
        job: None,
        run: None,
    };
    assert_eq!(serde_json::json!(request)["release"].as_object().unwrap().len(), 3);
}
