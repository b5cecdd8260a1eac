//! The user's calls to a broker.

use std::net::TcpStream;

use anyhow::{Context, Result, anyhow, bail, ensure};
use teesched_bundle::broker::{Deposit, Limits, Reply, Request, deposit_statement};
use teesched_bundle::keys::{Broker, PublicKey, Purpose};
use teesched_bundle::tls::{self, Call, Fault};

use crate::keyring::Keyring;
use crate::printable;

pub fn url(given: Option<&str>) -> Result<String> {
    let given = [given.map(String::from), std::env::var("TEESCHED_BROKER").ok()];
    let url = given.into_iter().flatten().find(|url| !url.is_empty());
    url.context("there is no broker; give --broker URL, or set TEESCHED_BROKER")
}

/// Checks that the broker is genuine and takes this user's deposit. Also returns the deposit's own
/// limits, which `asked` works out from the broker's.
///
/// `url` is `[SCHEME://]HOST:PORT[/KEY]`. Without a key it must be a broker that this user made.
pub fn introduce(
    url: &str,
    keyring: &Keyring,
    asked: impl FnOnce(&Limits) -> Limits,
) -> Result<(Broker, Limits)> {
    let form =
        || format!("--broker {url:?} is not tls://HOST:PORT/KEY, as `broker serve` prints it");
    let rest = url.trim().split_once("://").map_or(url.trim(), |(_, rest)| rest);
    let (address, key) = rest.split_once('/').unwrap_or((rest, ""));
    let has_port = address.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
    ensure!(has_port && address.len() < 300, form());
    let keys = match key.trim_end_matches('/') {
        "" => keyring.brokers(),
        key => vec![key.parse().ok().with_context(form)?],
    };
    ensure!(!keys.is_empty(), "{}: without its key, an impostor could take the job's", form());

    let call = call(address, &keys)?;
    let broker = Broker { address: address.into(), key: call.key };
    match ask(call, address, &Request::Introduce { depositor: keyring.signing.public() })? {
        Reply::Welcome { limits: Some(most), .. } => {
            let limits = asked(&most);
            match most.excess(&limits) {
                Some(why) => bail!("the broker at {address} refused: {why}"),
                None => Ok((broker, limits)),
            }
        }
        Reply::Welcome { limits: None, .. } => bail!(
            "the broker at {address} would give the key to a chip with old firmware; ask its owner \
             to upgrade teesched"
        ),
        _ => bail!("the broker at {address} answered another question; upgrade teesched"),
    }
}

pub fn deposit(broker: &Broker, keyring: &Keyring, deposit: &Deposit) -> Result<()> {
    let call = call(&broker.address, &[broker.key])?;
    let deposit = serde_json::to_string(deposit)?;
    let statement = deposit_statement(&broker.key, &call.nonce, &deposit);
    let signature = keyring.signing.sign(Purpose::Deposit, &statement);
    let request = Request::Deposit { depositor: keyring.signing.public(), deposit, signature };
    let reply = ask(call, &broker.address, &request)?;
    ensure!(matches!(reply, Reply::Deposited), "the broker did not take the key; upgrade teesched");
    Ok(())
}

fn call(address: &str, keys: &[PublicKey]) -> Result<Call<TcpStream>> {
    let call = tls::dial(address).map_err(Fault::Unreachable).and_then(|to| Call::start(to, keys));
    call.map_err(|fault| unusable(address, &fault))
}

fn ask(call: Call<TcpStream>, address: &str, request: &Request) -> Result<Reply> {
    match call.ask(request).map_err(|fault| unusable(address, &fault))? {
        Reply::Refused(why) | Reply::Unavailable(why) => {
            bail!("the broker at {address} refused: {}", printable(&why))
        }
        reply => Ok(reply),
    }
}

fn unusable(address: &str, fault: &Fault) -> anyhow::Error {
    anyhow!("cannot use the broker at {address}: {fault}; check --broker, and that the broker runs")
}
