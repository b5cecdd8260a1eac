//! Carrying a sealed guest's TLS stream to its broker.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use teesched_bundle::tls::{self, KEY_PATIENCE};
use teesched_protocol::CHUNK_BYTES;

use crate::bundle::BrokerUnavailable;

/// How long a guest may go on calling, with the work of a whole run at stake.
const COMMIT_PATIENCE: Duration = Duration::from_secs(600);

pub struct Broker<'a> {
    address: &'a str,
    /// `None` between calls.
    connection: Option<io::Result<TcpStream>>,
    patience: Duration,
    /// When the first of this question's calls failed, and how many have.
    failures: Option<(Instant, u32)>,
}

impl<'a> Broker<'a> {
    /// There is no point in booting without a broker, so this tries it.
    pub fn reach(address: &'a str) -> Result<Self, BrokerUnavailable> {
        let broker = Self { address, connection: None, patience: KEY_PATIENCE, failures: None };
        tls::dial(address).map_err(|error| broker.unavailable(&error.to_string()))?;
        Ok(broker)
    }

    /// The node may know a better reason than the guest's.
    pub fn unavailable(&self, why: &str) -> BrokerUnavailable {
        let own = self.connection.as_ref().and_then(|connection| connection.as_ref().err());
        let why = own.map_or(why.into(), ToString::to_string).replace(char::is_control, "?");
        BrokerUnavailable { address: self.address.into(), why }
    }

    fn connection(&mut self) -> &mut io::Result<TcpStream> {
        self.connection.get_or_insert_with(|| tls::dial(self.address))
    }

    /// The guest's last words to an impostor may find it gone, and the guest then says so.
    pub fn write(&mut self, bytes: &[u8]) {
        let _ = self.connection().as_mut().map(|stream| stream.write_all(bytes));
    }

    /// Empty once the call has ended or failed.
    pub fn read(&mut self) -> Vec<u8> {
        let (mut bytes, connection) = (vec![0; CHUNK_BYTES], self.connection());
        let Ok(stream) = connection else { return Vec::new() };
        let count = stream.read(&mut bytes).map_err(|error| *connection = Err(error));
        bytes.truncate(count.unwrap_or(0));
        bytes
    }

    /// Ends a call that failed. Returns the time for the next, unless it is time to give up.
    pub fn redial_at(&mut self) -> Option<Instant> {
        let (first, count) = self.failures.get_or_insert((Instant::now(), 0));
        (first.elapsed() < self.patience).then_some(())?;
        (*count, self.connection) = (*count + 1, None);
        Some(Instant::now() + tls::pause(*count))
    }

    pub fn has_given_key(&mut self) {
        (self.connection, self.failures, self.patience) = (None, None, COMMIT_PATIENCE);
    }
}
