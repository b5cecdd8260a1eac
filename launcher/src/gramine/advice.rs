//! Turning Gramine's log into the setting to change.

use teesched_common::decision::Enclave;

const MAX_LINES: usize = 20;
/// A process logs these when it ends after its parent.
const HARMLESS: [&str; 2] = ["Failed to send IPC msg", "process-exit notification failed"];

/// Words in Gramine 1.9's messages, and what to do about each.
fn remedy(line: &str, enclave: &Enclave) -> Option<String> {
    let says = |words: &[&str]| words.iter().any(|word| line.contains(word));
    Some(if says(&["no available TCS"]) {
        format!(
            "all {} thread slots (sgx.max_threads) are in use; raise --cpus-per-task, or give a \
             --tee-profile of a run with as many threads",
            enclave.threads
        )
    } else if says(&["Allocation of EPC memory", "add-pages IOCTL"]) {
        format!(
            "the node could not hold an enclave of {} MiB; lower --mem, or give a --tee-profile so \
             that memory is reserved for every process",
            enclave.size_mib
        )
    } else if says(&["Out of memory", "Out-of-memory", "ENOMEM", "PAL_ERROR_NOMEM"]) {
        too_small(enclave)
    } else if says(&["injected malicious signal", "no faulting address"]) {
        "the job probably had a memory fault, which only an sgx2 platform can pass to its handler; \
         run it natively to see whether it crashes, or choose another platform"
            .into()
    } else if says(&["AESM"]) {
        "ask your administrator to start aesmd, or to set `attestation = false`".into()
    } else if says(&["/dev/sgx_enclave"]) {
        "ask your administrator to let users open /dev/sgx_enclave and to mount /dev without noexec"
            .into()
    } else if says(&["EDMM"]) {
        "this node lacks EDMM; ask your administrator to set `edmm = false`".into()
    } else {
        return None;
    })
}

pub fn too_small(enclave: &Enclave) -> String {
    format!(
        "the enclave of {} MiB (sgx.enclave_size) is too small; raise --mem, or give a \
         --tee-profile of a larger sample",
        enclave.size_mib
    )
}

/// Gramine's distinct errors, each followed by its remedy if one is known. Its notices are dropped.
pub fn from_log(log: &[String], enclave: &Enclave, keep_notices: bool) -> Vec<String> {
    let mut lines = Vec::new();
    for line in log {
        let error = line.split_once("error: ").map(|(_, message)| message);
        let Some(message) = error.or(keep_notices.then_some(line)) else {
            continue;
        };
        let shown = format!("gramine: {}", message.trim());
        let remedy = remedy(message, enclave);
        let wanted = remedy.as_ref().map_or(lines.len() < MAX_LINES, |r| !lines.contains(r));
        if wanted
            && !lines.contains(&shown)
            && !HARMLESS.iter().any(|words| message.contains(words))
        {
            lines.push(shown);
            lines.extend(remedy);
        }
    }
    lines
}
