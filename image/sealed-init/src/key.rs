//! Asking the broker for the job's key.

use anyhow::{Context, Result, anyhow, bail};
use teesched_bundle::broker::{Reply, Request, report_data};
use teesched_bundle::bytes::{Bytes, Digest};
use teesched_bundle::grant::{self, Grant};
use teesched_bundle::keys::{self, Identity};
use teesched_bundle::manifest::Manifest;
use teesched_bundle::tls;
use teesched_image::options::Kind;
use teesched_protocol::sealed::FromGuest;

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
    // The host may name any job here. That decides only whose receipt the report can be.
    let job = host.ask(&FromGuest::WhichJob)?.try_into().ok().map(Bytes);
    let call = tls::Call::start(host.broker(), &[manifest.broker.key]).map_err(explain)?;
    let nonce = call.nonce;
    let evidence =
        hardware::evidence(kind, report_data(&nonce, &digest, job.as_ref(), &recipient))?;
    let request = Request::Release {
        manifest: digest,
        recipient: recipient.clone(),
        evidence: evidence.clone(),
        job,
    };
    let wrapped = match call.ask(&request).map_err(explain)? {
        Reply::Released(key) => key,
        Reply::Granted { key, signature } => {
            let grant = Grant { format: grant::FORMAT, nonce, recipient, evidence, signature };
            host.tell(&FromGuest::Granted(serde_json::to_vec(&grant)?.into()))?;
            key
        }
        Reply::Refused(why) => bail!("the broker refused the job's key: {why}"),
        Reply::Unavailable(why) => return Err(anyhow!(why).context(Unavailable)),
        _ => bail!("the broker answered another question"),
    };
    keys::unwrap(&wrapped, &own).ok().context("the key is damaged")
}
