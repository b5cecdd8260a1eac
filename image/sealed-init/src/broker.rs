//! The guest's calls to the broker: for its keys, and to commit what the job keeps.

use anyhow::{Context, Result, anyhow, bail};
use teesched_bundle::broker::{Nonce, Reply, Request, Start, commit_statement, report_data};
use teesched_bundle::bytes::{Bytes, Digest};
use teesched_bundle::data::Part;
use teesched_bundle::disk::Disk;
use teesched_bundle::grant::{self, Grant};
use teesched_bundle::job::Certificate;
use teesched_bundle::keys::{self, Identity, Purpose, SigningKey};
use teesched_bundle::manifest::Manifest;
use teesched_bundle::tasks::{Run, Task};
use teesched_bundle::tls;
use teesched_image::options::Kind;
use teesched_protocol::sealed::FromGuest;

use crate::hardware;
use crate::host::Host;

/// The broker could not answer, which is no refusal.
#[derive(Debug, thiserror::Error)]
#[error("the broker did not answer")]
pub struct Unavailable;

/// What lets this guest speak for its job, which has this `id`.
pub struct Signer {
    pub key: SigningKey,
    pub certificate: Certificate,
    pub id: Digest,
}

/// Calls until the broker answers, or the launcher gives up. Returns the last call's request too.
fn call(
    host: &Host,
    manifest: &Manifest,
    request: impl Fn(&Nonce) -> Result<Request>,
) -> Result<(Nonce, Request, Reply)> {
    let explain = |fault| match fault {
        tls::Fault::Unreachable(error) => anyhow!(error).context(Unavailable),
        _ => anyhow!("the guest will not talk to {}: {fault}", manifest.broker.address),
    };
    let once = || {
        let call = tls::Call::start(host.broker(), &[manifest.broker.key]).map_err(explain)?;
        let (nonce, request) = (call.nonce, request(&call.nonce)?);
        match call.ask(&request).map_err(explain)? {
            Reply::Unavailable(why) => Err(anyhow!(why).context(Unavailable)),
            reply => Ok((nonce, request, reply)),
        }
    };
    loop {
        match once() {
            Err(error)
                if error.is::<Unavailable>() && !host.ask(&FromGuest::Redial)?.is_empty() => {}
            outcome => return outcome,
        }
    }
}

pub fn release(
    host: &Host,
    kind: Kind,
    manifest: &Manifest,
    id: Digest,
    task: Task,
) -> Result<(Start, Signer)> {
    let (own, key) = (Identity::generate(), SigningKey::fresh()?);
    let (recipient, run) = (own.to_public().to_string(), Run { task, signer: key.public() });
    // The host may name any job here. That decides only whose receipt the report can be.
    let job = host.ask(&FromGuest::WhichJob)?.try_into().ok().map(Bytes);
    let request = |nonce: &Nonce| {
        let data = report_data(nonce, &id, job.as_ref(), Some(&run), &recipient);
        let (evidence, recipient) = (hardware::evidence(kind, data)?, recipient.clone());
        Ok(Request::Release { manifest: id, recipient, evidence, job, run: Some(run) })
    };
    match call(host, manifest, request)? {
        (
            nonce,
            Request::Release { recipient, evidence, .. },
            Reply::Started { start, certificate, signature },
        ) => {
            if let Some(signature) = signature {
                let (format, run) = (grant::FORMAT, Some(run));
                let grant = Grant { format, nonce, recipient, evidence, run, signature };
                host.tell(&FromGuest::Granted(serde_json::to_vec(&grant)?.into()))?;
            }
            let open = || serde_json::from_str(&keys::unwrap(&start, &own).ok()?).ok();
            let certificate = Certificate { run, signature: certificate };
            Ok((open().context("the key is damaged")?, Signer { key, certificate, id }))
        }
        (.., Reply::Refused(why)) => bail!("the broker refused the job's key: {why}"),
        _ => bail!("the broker answered another question"),
    }
}

/// Returns the disk that stands, which may be another run's, or else the broker's refusal.
pub fn commit(
    host: &Host,
    manifest: &Manifest,
    signer: &Signer,
    part: Part,
) -> Result<Result<Disk, String>> {
    let (id, run) = (signer.id, signer.certificate.run);
    let request = |nonce: &Nonce| {
        let signature =
            signer.key.sign(Purpose::Commit, &commit_statement(nonce, &id, &run, &part));
        Ok(Request::Commit { manifest: id, run, part, signature })
    };
    match call(host, manifest, request)?.2 {
        Reply::Kept(disk) => Ok(Ok(disk)),
        Reply::Refused(why) => Ok(Err(why)),
        _ => bail!("the broker answered another question"),
    }
}
