//! A chain of our own in the shape of AMD's, and reports that its chips sign.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use teesched_verify::amd::Root;
use teesched_verify::input::{self, Input};
use tempfile::TempDir;

const PSS: &str = "-sha384 -sigopt rsa_padding_mode:pss -sigopt rsa_pss_saltlen:48";
const AMD: &str = "1.3.6.1.4.1.3704.1";
pub const CHIP: [u8; 64] = [0xc1; 64];
pub const MEASUREMENT: [u8; 48] = [0xab; 48];
/// Exactly Genoa's floor.
const TCB: [u8; 8] = [9, 0, 0, 0, 0, 0, 30, 91];

pub struct Factory(TempDir);

impl Factory {
    /// It has a chip's key, `vcek`, and a cloud's, `vlek`.
    pub fn new() -> Self {
        let made = Self(TempDir::new().unwrap());
        let request = |name: &str, more: &str| {
            let files = format!("-keyout {name}.key -out {name}.pem -config /dev/null");
            made.openssl(&format!("req -x509 -nodes {PSS} {files} {more}"));
        };
        request("root", "-newkey rsa:2048 -subj /CN=ARK-Genoa");
        let by = |name| format!("-CA {name}.pem -CAkey {name}.key");
        request(
            "middle",
            &format!("-newkey rsa:2048 -subj /CN=SEV-Genoa -set_serial 2 {}", by("root")),
        );
        let levels = [(1, TCB[0]), (2, TCB[1]), (3, TCB[6]), (8, TCB[7])]
            .map(|(arc, level)| format!("-addext {AMD}.3.{arc}=ASN1:INTEGER:{level}"))
            .join(" ");
        let chip = format!("4=DER:{}", hex::encode(CHIP));
        for (name, holder) in [("vcek", &*chip), ("vlek", "5=ASN1:IA5STRING:CN=cloud.example")] {
            let key = "-newkey ec -pkeyopt ec_paramgen_curve:P-384 -subj /CN=SEV-VCEK";
            request(name, &format!("{key} {} {levels} -addext {AMD}.{holder}", by("middle")));
        }
        made
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn openssl(&self, words: &str) -> Vec<u8> {
        let done = Command::new("openssl").args(words.split(' ')).current_dir(&self.0).output();
        let done = done.unwrap();
        assert!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr));
        done.stdout
    }

    pub fn roots(&self) -> Vec<Root> {
        let [certificate, intermediate] = ["root.pem", "middle.pem"].map(|name| {
            let Ok(Input::Certificates(mut found)) = input::read(&self.path(name)) else {
                panic!()
            };
            found.keys.remove(0)
        });
        vec![Root { product: "Genoa", certificate, intermediate }]
    }

    /// In PEM. The intermediate's serial number is 2.
    pub fn revocation_list(&self, serial: u8) -> Vec<u8> {
        let entry = format!("R\t491231000000Z\t250101000000Z\t{serial:02X}\tunknown\t/CN=any\n");
        fs::write(self.path("index"), entry).unwrap();
        let settings =
            "[ca]\ndefault_ca=a\n[a]\ndatabase=index\ncrl_extensions=e\n[e]\nissuerAltName=DNS:a\n";
        fs::write(self.path("settings"), settings).unwrap();
        let signer = format!("-cert root.pem -keyfile root.key {}", PSS.replace("-sha", "-md sha"));
        self.openssl(&format!("ca -gencrl -config settings -crldays 1 {signer}"))
    }

    /// A Genoa's report of version 5, but for `changes`: bytes, each at its offset.
    pub fn report(&self, key: &str, changes: &[(usize, &[u8])]) -> Vec<u8> {
        let mut report = vec![0; 0x2a0];
        let usual: [(usize, &[u8]); 11] = [
            (0, &[5]),
            (0x0a, &[3]),
            (0x34, &[1]),
            (0x40, &[0x20]),
            (0x90, &MEASUREMENT),
            (0x180, &TCB),
            (0x188, &[25, 17, 1]),
            (0x1a0, &CHIP),
            (0x1f0, &TCB),
            (0x1f8, &[2]),
            (0x200, &[2]),
        ];
        for (at, bytes) in usual.iter().chain(changes) {
            report[*at..][..bytes.len()].copy_from_slice(bytes);
        }
        fs::write(self.path("body"), &report).unwrap();
        // A DER sequence of the two integers R and S.
        let signature = self.openssl(&format!("dgst -sha384 -sign {key}.key body"));
        let (r, s) = signature[4..].split_at(signature[3].into());
        for (number, end) in [(r, 0x2a0 + 72), (&s[2..], 0x4a0)] {
            report.extend(number.iter().rev());
            report.resize(end, 0);
        }
        report
    }
}
