//! Listening, and TLS.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::fcntl::Flock;
use nix::sys::socket::{Backlog, MsgFlags, listen, recv};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::json;
use teesched_bundle::broker::{
    Greeting, MAX_REQUEST_BYTES, Nonce, PROTOCOL, read_line, write_line,
};
use teesched_bundle::tls::provider;
use teesched_common::process::{raise_file_limit, warn};

use super::erase;
use super::requests::Broker;
use super::store::Store;
use super::throttle::Throttle;

/// The life of a connection, and so of its nonce.
const PATIENCE: Duration = Duration::from_secs(60);
/// All that a connection may send, the handshake included.
const MAX_BYTES: usize = 256 << 10;
const ERASE_EVERY: Duration = Duration::from_secs(600);

pub fn serve(store: Store, address: &str) -> Result<()> {
    let rules = store.rules()?;
    let server = Server::listen(store, address)?;
    writeln!(io::stdout(), "serving {}", server.url)?;
    if rules.chips.is_empty() && !rules.limits().emulated {
        warn(
            "warning: no chip is enrolled, so no real guest gets a key; run `teesched broker enrol`",
        );
    }
    server.run()
}

pub struct Server {
    pub url: String,
    broker: Arc<Broker>,
    config: Arc<ServerConfig>,
    listener: TcpListener,
    _lock: Flock<File>,
}

impl Server {
    pub fn listen(store: Store, address: &str) -> Result<Self> {
        let lock = store.lock()?;
        let (config, rules) = (tls(&store)?, store.rules()?);
        store.endorsements()?;
        raise_file_limit();
        let listener = TcpListener::bind(address)
            .with_context(|| format!("cannot listen on {address:?}; give a free ADDRESS:PORT"))?;
        // An array's tasks all call at once.
        listen(&listener, Backlog::MAXALLOWABLE)?;
        let local = listener.local_addr()?;
        let host = if local.ip().is_unspecified() {
            format!("{}:{}", nix::unistd::gethostname()?.to_string_lossy(), local.port())
        } else {
            local.to_string()
        };
        let floors: Vec<_> = rules.floors.iter().map(ToString::to_string).collect();
        let limits = rules.limits();
        store.log(
            json!({"event": "started", "address": local, "floors": floors, "limits": limits}),
        )?;
        let url = format!("tls://{host}/{}", store.key);
        Ok(Self { url, broker: Broker::new(store).into(), config, listener, _lock: lock })
    }

    pub fn run(self) -> ! {
        let eraser = Arc::clone(&self.broker);
        thread::spawn(move || {
            loop {
                for fault in erase::all_ended_keys(&eraser.store) {
                    warn(format_args!("{fault:#}"));
                }
                thread::sleep(ERASE_EVERY);
            }
        });
        let (mut throttle, mut quiet_until) = (Throttle::default(), Instant::now());
        loop {
            let Ok((socket, peer)) = self.listener.accept() else {
                thread::sleep(Duration::from_millis(100));
                continue;
            };
            let (peer, now) = (peer.ip().to_canonical(), Instant::now());
            if let Some(ticket) = throttle.admit(peer, now) {
                let (broker, config) = (Arc::clone(&self.broker), Arc::clone(&self.config));
                let socket = Bounded { socket, deadline: now + PATIENCE, left: MAX_BYTES };
                let _ = thread::Builder::new().spawn(move || {
                    let _ = converse(&broker, config, peer, socket);
                    drop(ticket);
                });
            } else if now >= quiet_until {
                // A flood must not fill the log.
                quiet_until = now + PATIENCE;
                let _ = self.broker.store.log(json!({"event": "throttled", "peer": peer}));
            }
        }
    }
}

/// Callers know the key, so the certificate only has to carry it.
pub fn tls(store: &Store) -> Result<Arc<ServerConfig>> {
    let key = PrivatePkcs8KeyDer::from(store.private_key.clone());
    let certificate = rcgen::CertificateParams::default().self_signed(&(&key).try_into()?)?;
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_no_client_auth()
        .with_single_cert(vec![certificate.into()], key.into())?;
    config.send_tls13_tickets = 0;
    Ok(config.into())
}

pub fn converse(
    broker: &Broker,
    config: Arc<ServerConfig>,
    peer: IpAddr,
    transport: impl Read + Write,
) -> Result<()> {
    let mut stream = BufReader::new(StreamOwned::new(ServerConnection::new(config)?, transport));
    let nonce = Nonce::random()?;
    write_line(stream.get_mut(), &Greeting { format: PROTOCOL, nonce })?;
    let request = match read_line(&mut stream, MAX_REQUEST_BYTES) {
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => Err(error.to_string()),
        request => Ok(request?),
    };
    broker.answer(peer, &nonce, request, |reply| write_line(stream.get_mut(), reply))?;
    stream.get_mut().conn.send_close_notify();
    Ok(stream.get_mut().flush()?)
}

/// A socket that a slow or talkative caller cannot hold.
struct Bounded {
    socket: TcpStream,
    deadline: Instant,
    left: usize,
}

impl Bounded {
    fn time_left(&self) -> io::Result<Option<Duration>> {
        let left = self.deadline.checked_duration_since(Instant::now());
        left.filter(|left| !left.is_zero()).map(Some).ok_or(io::ErrorKind::TimedOut.into())
    }
}

impl Read for Bounded {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.socket.set_read_timeout(self.time_left()?)?;
        let count = self.socket.read(bytes)?;
        self.left = self.left.checked_sub(count).ok_or(io::ErrorKind::FileTooLarge)?;
        Ok(count)
    }
}

impl Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // The kernel would take these bytes for a caller that has already hung up.
        let flags = MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT;
        if !matches!(
            recv(self.socket.as_raw_fd(), &mut [0], flags),
            Ok(1) | Err(nix::Error::EAGAIN)
        ) {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        self.socket.set_write_timeout(self.time_left()?)?;
        self.socket.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
