//! Each command, and the program that declares its options and runs it.

pub struct Program {
    /// It is beside `teesched`.
    pub file: &'static str,
    pub package: &'static str,
    /// Whether its first word is the command's name.
    pub takes_name: bool,
}

const PYTHON: Program = program("teesched-python", "teesched", true);
const PROFILER: Program = program("teesched-profile", "teesched-node", false);
const LAUNCHER: Program = program("teesched-launch", "teesched-node", true);
const SEALING: Program = program("teesched-seal", "teesched-client", true);
const BUILDER: Program = program("teesched-image", "teesched-client", false);
const VERIFIER: Program = program("teesched-verify", "teesched-client", false);

const fn program(file: &'static str, package: &'static str, takes_name: bool) -> Program {
    Program { file, package, takes_name }
}

/// The name, the program and the summary.
pub const COMMANDS: &[(&str, Program, &str)] = &[
    ("profile", PROFILER, "measure a native run"),
    ("predict", PYTHON, "show each platform's slowdown, and the decision"),
    ("explain", PYTHON, "show where a job went and why"),
    ("launch", LAUNCHER, "run a command in a platform, outside Slurm"),
    ("verify", VERIFIER, "check a job's attestation evidence"),
    ("audit", PYTHON, "show which of a study's jobs ran protected"),
    ("seal", SEALING, "encrypt a job, so that the cluster cannot read it"),
    ("data", SEALING, "encrypt a data set once, for the jobs that its owner approves"),
    ("unseal", SEALING, "check and decrypt a sealed job's result"),
    ("broker", SEALING, "keep the keys of sealed jobs and data, and approve jobs"),
    ("survey", PYTHON, "show what each TEE would cost the jobs that the cluster has run"),
    ("evaluate", PYTHON, "score the models on held-out programs"),
    ("calibrate", PYTHON, "time the benchmark suite on a platform"),
    ("train", PYTHON, "fit a model to published and site measurements"),
    ("model", PYTHON, "list, show, promote or roll back models"),
    ("report", PYTHON, "write an HTML page on how well a model fits"),
    ("stats", PYTHON, "count decisions, and how finished jobs fitted their limits"),
    ("load", PYTHON, "write the snapshot of the queue that routing reads"),
    ("init", PYTHON, "draft teesched.toml from the running cluster"),
    ("doctor", PYTHON, "check the installation and this node's hardware"),
    ("image", BUILDER, "build the guest kernel and initramfs"),
    ("sandbox", PYTHON, "run a private Slurm cluster on loopback"),
];
