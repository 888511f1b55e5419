//! Private keys. rustls reads a CA's, because rcgen reads only PKCS #8, and cert-manager writes PKCS #1 or SEC 1 by default.

use rcgen::{KeyPair, PublicKeyData, SignatureAlgorithm, SigningKey};
use rustls::{
    SignatureScheme,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::{CertifiedKey, Signer},
};

use super::ca::{BadCa, parse};

/// Every handshake checks signatures by these keys. rcgen's default is P-384, which ring computes many times more slowly.
pub fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

pub struct CaKey {
    signer: Box<dyn Signer>,
    algorithm: &'static SignatureAlgorithm,
    public_key: Vec<u8>,
}

impl CaKey {
    /// Reads the key of `certificate`. No error quotes the text.
    pub fn read(pem: &str, certificate: &CertificateDer<'static>) -> Result<Self, BadCa> {
        let der = PrivateKeyDer::from_pem_slice(pem.as_bytes()).or(Err(BadCa::Key))?;
        let key = shipshape_transport::crypto().key_provider.load_private_key(der).or(Err(BadCa::Key))?;
        let pair = CertifiedKey::new(vec![certificate.clone()], key);
        pair.keys_match().or(Err(BadCa::OtherKey))?;

        let algorithms = [
            (SignatureScheme::ECDSA_NISTP256_SHA256, &rcgen::PKCS_ECDSA_P256_SHA256),
            (SignatureScheme::ECDSA_NISTP384_SHA384, &rcgen::PKCS_ECDSA_P384_SHA384),
            (SignatureScheme::ED25519, &rcgen::PKCS_ED25519),
            (SignatureScheme::RSA_PKCS1_SHA256, &rcgen::PKCS_RSA_SHA256),
        ];
        let (signer, algorithm) = algorithms
            .into_iter()
            .find_map(|(scheme, algorithm)| Some((pair.key.choose_scheme(&[scheme])?, algorithm)))
            .ok_or(BadCa::Key)?;
        let public_key = parse(certificate)?.public_key().subject_public_key.data.to_vec();
        Ok(Self { signer, algorithm, public_key })
    }
}

impl PublicKeyData for CaKey {
    fn der_bytes(&self) -> &[u8] {
        &self.public_key
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        self.algorithm
    }
}

impl SigningKey for CaKey {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        self.signer.sign(message).or(Err(rcgen::Error::RemoteKeyError))
    }
}
