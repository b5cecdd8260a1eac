//! AMD's certificates, and its lists of revoked ones (VCEK specification, 57230).

use ring::signature::{RSA_PSS_2048_8192_SHA384, UnparsedPublicKey};
use sev::certs::snp::builtin::{genoa, milan, turin};
use sev::certs::snp::{Certificate as AmdCertificate, Verifiable};
use x509_cert::Certificate;
use x509_cert::crl::CertificateList;
use x509_cert::der::{DecodePem, Encode};

const OID: &str = "1.3.6.1.4.1.3704.1";
const ROOTS: [(&str, &[u8], &[u8]); 3] = [
    ("Milan", milan::ARK, milan::ASK),
    ("Genoa", genoa::ARK, genoa::ASK),
    ("Turin", turin::ARK, turin::ASK),
];

/// What is trusted for one generation of chips.
#[derive(Clone)]
pub struct Root {
    pub product: &'static str,
    pub certificate: Certificate,
    /// The one that signs chips' own keys.
    pub intermediate: Certificate,
}

pub fn roots() -> Vec<Root> {
    let read = |pem: &[u8]| Certificate::from_pem(pem.trim_ascii()).ok();
    let root = |(product, root, usual)| {
        Some(Root { product, certificate: read(root)?, intermediate: read(usual)? })
    };
    ROOTS.into_iter().filter_map(root).collect()
}

/// What a user or a host brings. None of it counts unless it leads to a [`Root`].
#[derive(Clone, Default)]
pub struct Certificates {
    pub keys: Vec<Certificate>,
    pub revocations: Vec<CertificateList>,
}

impl Certificates {
    pub fn add(&mut self, more: Self) {
        self.keys.extend(more.keys);
        self.revocations.extend(more.revocations);
    }
}

/// `suffix` follows AMD's object identifier.
pub fn extension<'a>(key: &'a Certificate, suffix: &str) -> Option<&'a [u8]> {
    let wanted = format!("{OID}.{suffix}");
    let mut all = key.tbs_certificate.extensions.iter().flatten();
    all.find(|e| e.extn_id.to_string() == wanted).map(|e| e.extn_value.as_bytes())
}

/// The generation that a key's issuer is named for. [`chain`] shows whether that is true.
pub fn product(key: &Certificate) -> Option<&'static str> {
    let issuer = key.tbs_certificate.issuer.to_string();
    ROOTS.into_iter().map(|(product, ..)| product).find(|product| issuer.contains(product))
}

fn signs(issuer: &Certificate, subject: &Certificate) -> bool {
    issuer.tbs_certificate.subject == subject.tbs_certificate.issuer
        && (&AmdCertificate::from(issuer.clone()), &AmdCertificate::from(subject.clone()))
            .verify()
            .is_ok()
}

fn signs_list(root: &Certificate, list: &CertificateList) -> bool {
    let key = root.tbs_certificate.subject_public_key_info.subject_public_key.raw_bytes();
    let key = UnparsedPublicKey::new(&RSA_PSS_2048_8192_SHA384, key);
    let signed = list.tbs_cert_list.to_der();
    signed.is_ok_and(|signed| key.verify(&signed, list.signature.raw_bytes()).is_ok())
}

/// A key's way to a root.
pub struct Chain {
    pub product: &'static str,
    /// Whether a revocation list of that root was there, and in date.
    pub has_list: bool,
}

pub fn chain(
    leaf: &Certificate,
    others: &Certificates,
    roots: &[Root],
    now: u64,
) -> Result<Chain, String> {
    for Root { product, certificate: root, intermediate } in roots {
        // A cloud provider's VLEK has an intermediate of its own, which must be among `others`.
        let mut middles = std::iter::once(intermediate).chain(&others.keys);
        let Some(middle) = middles.find(|middle| signs(middle, leaf) && signs(root, middle)) else {
            continue;
        };
        for certificate in [leaf, middle, root] {
            let validity = certificate.tbs_certificate.validity;
            let (from, to) = (validity.not_before, validity.not_after);
            if !(from.to_unix_duration().as_secs()..=to.to_unix_duration().as_secs()).contains(&now)
            {
                return Err(format!(
                    "a certificate is valid only from {from} to {to}; fetch it again, or set --at"
                ));
            }
        }
        let mut has_list = false;
        let is_its =
            |list: &&CertificateList| list.tbs_cert_list.issuer == root.tbs_certificate.subject;
        for list in others.revocations.iter().filter(is_its) {
            if !signs_list(root, list) {
                return Err(format!("{product}'s revocation list was changed; fetch it again"));
            }
            // A revocation is for good, so an old list counts too. Chips' keys have no serial numbers.
            let mut revoked = list.tbs_cert_list.revoked_certificates.iter().flatten();
            if revoked.any(|entry| entry.serial_number == middle.tbs_certificate.serial_number) {
                return Err("AMD has revoked the key's issuer; fetch the chip's certificate and \
                            AMD's chain again"
                    .into());
            }
            let until = list.tbs_cert_list.next_update;
            has_list |= until.is_some_and(|until| now <= until.to_unix_duration().as_secs());
        }
        return Ok(Chain { product, has_list });
    }
    let issuer = &leaf.tbs_certificate.issuer;
    let has_issuer = others.keys.iter().any(|other| other.tbs_certificate.subject == *issuer);
    if issuer.to_string().contains("SEV-VLEK") && !has_issuer {
        return Err("the key is a cloud provider's VLEK; add AMD's intermediate certificate for \
                    VLEKs (the ASVK, in its key service's vlek/v1/PRODUCT/cert_chain) with --certs"
            .into());
    }
    Err("the signing key does not lead to AMD's Milan, Genoa or Turin root".into())
}

#[cfg(test)]
mod tests {
    use x509_cert::der::Decode;

    use super::*;

    /// The roots' own certificates are the only ones that AMD signed and that need no chip.
    #[test]
    fn a_chain_must_be_signed_by_amd_and_in_date() {
        let roots = roots();
        assert_eq!(roots.len(), ROOTS.len());
        for Root { product, certificate, intermediate: signed } in roots.clone() {
            let from = signed.tbs_certificate.validity.not_before.to_unix_duration().as_secs();
            let mut forged = signed.to_der().unwrap();
            *forged.last_mut().unwrap() ^= 1;
            let forged = Certificate::from_der(&forged).unwrap();
            let others = Certificates { keys: vec![certificate], revocations: Vec::new() };
            let check = |key, now| chain(key, &others, &roots, now).map(|chain| chain.product);
            assert_eq!(check(&signed, from + 60), Ok(product));
            assert!(check(&signed, from - 1).unwrap_err().contains("valid only from"));
            assert!(check(&forged, from + 60).unwrap_err().contains("does not lead"));
        }
    }
}
