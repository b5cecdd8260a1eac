//! Calling a broker over TLS 1.3. It is known by its key alone: no authority or clock is trusted.

use std::io::{self, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpStream, ToSocketAddrs};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ring::signature::{ED25519, UnparsedPublicKey};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{
    CertificateError, ClientConfig, ClientConnection, DigitallySignedStruct, SignatureScheme,
    StreamOwned,
};

use crate::broker::{
    Greeting, MAX_REPLY_BYTES, Nonce, PROTOCOL, Reply, Request, read_line, write_line,
};
use crate::bytes::Bytes;
use crate::keys::PublicKey;

/// How long a guest may go on calling for its key.
pub const KEY_PATIENCE: Duration = Duration::from_secs(30);
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("it does not hold the broker's key, so it is an impostor or another service")]
    Impostor,
    #[error("it speaks another version of the protocol")]
    Version,
    #[error("{0}")]
    Unreachable(io::Error),
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        match error.get_ref().and_then(|inner| inner.downcast_ref::<rustls::Error>()) {
            Some(_) => Self::Impostor,
            None => Self::Unreachable(error),
        }
    }
}

// rustls deprecates it for having no post-quantum key exchange, which age's X25519 keys lack too.
#[allow(deprecated)]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// A connection to `HOST:PORT` on which nothing waits for long.
pub fn dial(address: &str) -> io::Result<TcpStream> {
    let mut outcome = Err(io::ErrorKind::AddrNotAvailable.into());
    for candidate in address.to_socket_addrs()? {
        outcome = outcome.or_else(|_: io::Error| TcpStream::connect_timeout(&candidate, TIMEOUT));
    }
    let stream = outcome?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.set_write_timeout(Some(TIMEOUT))?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

/// How long to wait after so many failed calls. It varies, since an array's tasks fail together.
pub fn pause(failures: u32) -> Duration {
    let share = Bytes::<1>::random().map_or(0, |byte| byte.0[0]);
    Duration::from_micros((256 + u64::from(share)) * (500 << failures.min(4)))
}

/// A broker that has proved its key, and waits for one request.
pub struct Call<S: Read + Write> {
    stream: BufReader<StreamOwned<ClientConnection, S>>,
    pub key: PublicKey,
    pub nonce: Nonce,
}

impl<S: Read + Write> Call<S> {
    /// The other end must hold one of `keys`.
    pub fn start(transport: S, keys: &[PublicKey]) -> Result<Self, Fault> {
        let pinned = Arc::new(Pinned { keys: keys.into(), proved: OnceLock::new() });
        let connection = || {
            let config = ClientConfig::builder_with_provider(provider())
                .with_protocol_versions(&[&rustls::version::TLS13])?
                .dangerous()
                .with_custom_certificate_verifier(pinned.clone())
                .with_no_client_auth();
            ClientConnection::new(config.into(), Ipv4Addr::UNSPECIFIED.into())
        };
        let connection = connection().map_err(|e| Fault::Unreachable(io::Error::other(e)))?;
        let mut stream = BufReader::new(StreamOwned::new(connection, transport));
        let Greeting { format, nonce } = read_line(&mut stream, MAX_REPLY_BYTES)?;
        let key = *pinned.proved.get().ok_or(Fault::Impostor)?;
        if format == PROTOCOL { Ok(Self { stream, key, nonce }) } else { Err(Fault::Version) }
    }

    pub fn ask(mut self, request: &Request) -> Result<Reply, Fault> {
        write_line(self.stream.get_mut(), request)?;
        Ok(read_line(&mut self.stream, MAX_REPLY_BYTES)?)
    }
}

#[derive(Debug)]
struct Pinned {
    keys: Vec<PublicKey>,
    proved: OnceLock<PublicKey>,
}

impl ServerCertVerifier for Pinned {
    /// The certificate is never parsed: the handshake's signature is checked against our own copy
    /// of the key.
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(CertificateError::BadSignature.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        _: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let made_it = |key: &&PublicKey| {
            UnparsedPublicKey::new(&ED25519, key.0).verify(message, signed.signature()).is_ok()
        };
        let key = self.keys.iter().find(made_it).ok_or(CertificateError::BadSignature)?;
        self.proved.get_or_init(|| *key);
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }
}
