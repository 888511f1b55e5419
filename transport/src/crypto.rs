//! The process's TLS provider, and the hash by which certificates and tokens are recognised.

use base64::{Engine, engine::general_purpose::STANDARD};
use ring::digest::{SHA256, digest};
use rustls::{
    NamedGroup,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, pem::PemObject},
};

/// Returns the TLS provider. This also makes it the process's default, because some libraries panic without one.
pub fn crypto() -> CryptoProvider {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds with a C compiler alone")]
    let mut provider = rustls::crypto::ring::default_provider();
    // A client starts with its first group, and rustls puts P-384 there. ring computes that curve in generic code, which
    // makes it most of a handshake's cost, and after a restart a whole fleet shakes hands at once.
    provider.kx_groups.sort_by_key(|group| group.name() != NamedGroup::X25519);
    // This fails only if there is a default already.
    let _ = provider.clone().install_default();
    provider
}

pub fn sha256(bytes: &[u8]) -> [u8; 32] {
    let mut hash = [0; 32];
    hash.copy_from_slice(digest(&SHA256, bytes).as_ref());
    hash
}

/// The SHA-256 of the first certificate in `pem`.
pub fn fingerprint(pem: &str) -> Option<[u8; 32]> {
    let certificate = CertificateDer::from_pem_slice(pem.as_bytes()).ok()?;
    Some(sha256(&certificate))
}

/// The SHA-256 of each certificate in `pem`, in order.
pub fn fingerprints(pem: &str) -> Vec<[u8; 32]> {
    let certificates = CertificateDer::pem_slice_iter(pem.as_bytes()).map_while(Result::ok);
    certificates.map(|certificate| sha256(&certificate)).collect()
}

pub fn to_pem(certificate: &[u8]) -> String {
    /// A line of PEM has 64 characters, which encode this many bytes.
    const BYTES_IN_A_LINE: usize = 48;
    let lines: Vec<String> = certificate.chunks(BYTES_IN_A_LINE).map(|bytes| STANDARD.encode(bytes)).collect();
    format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", lines.join("\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// tonic's clients take the process's default.
    #[test]
    fn a_handshake_starts_with_x25519_and_a_peer_may_still_choose_p384() {
        crypto();
        let provider = CryptoProvider::get_default().unwrap();
        let groups = Vec::from_iter(provider.kx_groups.iter().map(|group| group.name()));
        assert_eq!(groups[0], NamedGroup::X25519);
        assert!(groups.contains(&NamedGroup::secp384r1));
    }
}
