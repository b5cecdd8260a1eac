//! Asking the broker for the job's key.

use anyhow::{Context, Result, anyhow, bail};
use teesched_bundle::broker::{Reply, Request, report_data};
use teesched_bundle::bytes::Digest;
use teesched_bundle::keys::{self, Identity};
use teesched_bundle::manifest::Manifest;
use teesched_bundle::tls;
use teesched_image::options::Kind;

use crate::hardware;
use crate::host::Host;

/// The broker could not answer, which is no refusal.
#[derive(Debug, thiserror::Error)]
#[error("the broker did not answer")]
pub struct Unavailable;

pub fn fetch(host: &Host, kind: Kind, manifest: &Manifest, digest: Digest) -> Result<Identity> {
    let address = &manifest.broker.address;
    let explain = |fault| match fault {
        tls::Fault::Unreachable(error) => anyhow!(error).context(Unavailable),
        _ => anyhow!("the guest will not talk to {address}: {fault}"),
    };
    let own = Identity::generate();
    let recipient = own.to_public().to_string();
    let call = tls::Call::start(host.broker(), &[manifest.broker.key]).map_err(explain)?;
    let evidence = hardware::evidence(kind, report_data(&call.nonce, &digest, &recipient))?;
    match call.ask(&Request::Release { manifest: digest, recipient, evidence }).map_err(explain)? {
        Reply::Released(wrapped) => keys::unwrap(&wrapped, &own).ok().context("the key is damaged"),
        Reply::Refused(why) => bail!("the broker refused the job's key: {why}"),
        Reply::Unavailable(why) => Err(anyhow!(why).context(Unavailable)),
        _ => bail!("the broker answered another question"),
    }
}
