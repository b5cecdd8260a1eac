//! Ed25519 keys, which sign, and age's X25519 keys, which encrypt.

use age::secrecy::ExposeSecret;
pub use age::x25519::{Identity, Recipient};
use anyhow::{Result, anyhow};
use bech32::FromBase32;
use ring::rand::SystemRandom;
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use serde::{Deserialize, Serialize};

use crate::bytes::Bytes;

pub type PublicKey = Bytes<32>;
pub type Signature = Bytes<64>;

/// Where a broker listens, and the key that it is known by.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Broker {
    /// `HOST:PORT`.
    pub address: String,
    pub key: PublicKey,
}

/// What is signed. A signature for one purpose is no good for another.
#[derive(Clone, Copy)]
pub enum Purpose {
    Manifest,
    Deposit,
    Grant,
    Result,
    Signer,
    Commit,
}

impl Purpose {
    fn message(self, content: &[u8]) -> Vec<u8> {
        let label = match self {
            Self::Manifest => "teesched manifest 1\0",
            Self::Deposit => "teesched deposit 1\0",
            Self::Grant => "teesched grant 1\0",
            Self::Result => "teesched result 1\0",
            Self::Signer => "teesched signer 1\0",
            Self::Commit => "teesched commit 1\0",
        };
        [label.as_bytes(), content].concat()
    }

    pub fn verifies(self, key: &PublicKey, content: &[u8], signature: &Signature) -> bool {
        UnparsedPublicKey::new(&ED25519, key.0).verify(&self.message(content), &signature.0).is_ok()
    }
}

pub struct SigningKey(Ed25519KeyPair);

impl SigningKey {
    /// A new key, in PKCS #8.
    pub fn generate() -> Result<Vec<u8>> {
        let document = Ed25519KeyPair::generate_pkcs8(&SystemRandom::new());
        Ok(document.map_err(|_| anyhow!("there are no random numbers"))?.as_ref().into())
    }

    pub fn from_pkcs8(document: &[u8]) -> Result<Self> {
        Ed25519KeyPair::from_pkcs8(document).map(Self).map_err(|_| anyhow!("the key is damaged"))
    }

    /// One that is never stored.
    pub fn fresh() -> Result<Self> {
        Self::from_pkcs8(&Self::generate()?)
    }

    pub fn public(&self) -> PublicKey {
        Bytes(std::array::from_fn(|index| self.0.public_key().as_ref()[index]))
    }

    pub fn sign(&self, purpose: Purpose, content: &[u8]) -> Signature {
        let signature = self.0.sign(&purpose.message(content));
        Bytes(std::array::from_fn(|index| signature.as_ref()[index]))
    }
}

pub fn secret_text(identity: &Identity) -> String {
    identity.to_string().expose_secret().into()
}

pub fn identity(text: &str) -> Result<Identity> {
    text.trim().parse().map_err(|_| anyhow!("the key is damaged"))
}

/// Refuses a point of low order, on which age would panic.
pub fn recipient(text: &str) -> Result<Recipient> {
    let point = || Vec::<u8>::from_base32(&bech32::decode(text).ok()?.1).ok()?.try_into().ok();
    let is_sound = point().is_some_and(|point| x25519_dalek::x25519([1; 32], point) != [0; 32]);
    text.parse().ok().filter(|_| is_sound).ok_or_else(|| anyhow!("it is not an age recipient"))
}

/// A secret, for the holder of `to` alone.
pub fn wrap(secret: &str, to: &Recipient) -> Result<Vec<u8>> {
    Ok(age::encrypt(to, secret.as_bytes())?)
}

pub fn unwrap(wrapped: &[u8], own: &Identity) -> Result<String> {
    Ok(String::from_utf8(age::decrypt(own, wrapped)?)?)
}
