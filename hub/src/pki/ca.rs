//! One CA, and the certificates that it signs.

use std::{collections::HashSet, sync::Arc};

use parking_lot::Mutex;
use rcgen::{
    BasicConstraints, Certificate, CertificateParams, DistinguishedName, DnType, DnValue, ExtendedKeyUsagePurpose,
    IsCa, Issuer, KeyIdMethod, KeyUsagePurpose, PublicKeyData, SubjectPublicKeyInfo,
};
use rustls::{
    RootCertStore,
    pki_types::{CertificateDer, UnixTime, pem::PemObject},
    server::{WebPkiClientVerifier, danger::ClientCertVerifier},
};
use shipshape_transport::{HUB_TLS_NAME, sha256};
use time::{Duration, OffsetDateTime};
use x509_parser::{der_parser::asn1_rs::Tag, extensions::ParsedExtension, prelude::X509Certificate};

use super::{
    fitness,
    key::{CaKey, new_key},
};

const CA_LIFE: Duration = Duration::days(20 * 365);
/// A peer whose clock is slow must not find a new certificate to be from the future.
const BACKDATE: Duration = Duration::days(1);
/// A CA remembers this many of the certificates that it has verified, which take about 2 MB.
const MOST_REMEMBERED: usize = 50_000;

#[derive(Debug, thiserror::Error)]
pub enum BadCa {
    #[error("it is not a certificate in PEM")]
    Certificate,
    #[error(
        "it is not an unencrypted key in PEM, of the type ECDSA P-256 or P-384, Ed25519, or RSA with 2048 to 4096 bits"
    )]
    Key,
    #[error("it is the key of another certificate than the first in the CA's .crt file")]
    OtherKey,
    #[error("it is missing, and the CA is not marked as retired")]
    NoKey,
    #[error("it is not a CA's certificate: its basic constraints must say CA:TRUE")]
    NotCa,
    #[error("its key usage lacks keyCertSign, so TLS clients would refuse what it signs")]
    NoCertSign,
    #[error("its extended key usage lacks serverAuth, so TLS clients would refuse the hub")]
    NoServerAuth,
    #[error(
        "it has name constraints, and the hub's certificate has names such as {HUB_TLS_NAME}, localhost and 127.0.0.1; \
         use a CA without them"
    )]
    NameConstraints,
    #[error("it has the extension {0}, which is malformed, or is critical and not known to every TLS client")]
    Extension(String),
    #[error("its subject is empty, so TLS clients would refuse what it signs")]
    NoSubject,
    #[error("it is not valid before {0}")]
    NotYetValid(jiff::Timestamp),
    #[error("it has expired")]
    Expired,
    #[error("it expires at {0}, and a new CA must last at least {days} more days", days = fitness::LEAST_DAYS_LEFT)]
    ExpiresSoon(jiff::Timestamp),
    #[error("it has the key of CA {0}, and a rotation needs a new key")]
    OldKey(usize),
    #[error("agents could not verify what it signs for {HUB_TLS_NAME}: {0}")]
    Unverifiable(#[from] rustls::Error),
    #[error("it cannot sign: {0}")]
    Signing(#[from] rcgen::Error),
}

/// The text of one CA's files.
#[derive(Clone, PartialEq, Eq)]
pub struct CaFiles {
    pub certificate: String,
    /// Only a retired CA may lack it.
    pub key: Option<String>,
    pub is_retired: bool,
}

impl CaFiles {
    /// Each CA has a name of its own, so that a client with two of them in its bundle can tell them apart.
    pub fn generate(number: usize) -> Result<Self, rcgen::Error> {
        let key = new_key()?;
        let name = if number == 1 { "Shipshape hub CA".into() } else { format!("Shipshape hub CA {number}") };
        let mut params = params(&name, vec![], CA_LIFE)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        Ok(Self { certificate: params.self_signed(&key)?.pem(), key: Some(key.serialize_pem()), is_retired: false })
    }
}

pub struct Ca {
    /// Its place in the folder, from 1.
    pub number: usize,
    pub certificate: CertificateDer<'static>,
    pub fingerprint: [u8; 32],
    /// When it expires, in Unix seconds.
    pub expires: i64,
    pub(super) files: CaFiles,
    /// This CA's name and key, signed by the CA before it. It leads those who know only that CA to this one, and never
    /// the other way. It is made when the folder is read, so it is absent if the earlier key has been removed.
    pub(super) cross_certificate: Option<CertificateDer<'static>>,
    issuer: Option<Issuer<'static, CaKey>>,
    agent_verifier: Arc<dyn ClientCertVerifier>,
    /// The SHA-256 of each agent's certificate that has lately been verified.
    verified: Mutex<HashSet<[u8; 32]>>,
}

impl Ca {
    /// Reads the CA that follows the `earlier` ones, and tries out what peers will need of it.
    pub fn read(files: CaFiles, earlier: &[Arc<Self>]) -> Result<Self, BadCa> {
        let certificate = CertificateDer::from_pem_slice(files.certificate.as_bytes()).or(Err(BadCa::Certificate))?;
        let parsed = parse(&certificate)?;
        if !earlier.is_empty() {
            fitness::check_purpose(&parsed)?;
        }
        let issuer = match &files.key {
            Some(pem) => Some(Issuer::from_ca_cert_der(&certificate, CaKey::read(pem, &certificate)?)?),
            None if files.is_retired => None,
            None => return Err(BadCa::NoKey),
        };
        for other in earlier {
            if parse(&other.certificate)?.public_key().raw == parsed.public_key().raw {
                return Err(BadCa::OldKey(other.number));
            }
        }
        let previous_issuer = earlier.last().and_then(|previous| previous.issuer.as_ref());
        let ca = Self {
            number: earlier.len() + 1,
            fingerprint: sha256(&certificate),
            expires: parsed.validity().not_after.timestamp(),
            cross_certificate: previous_issuer.map(|previous| cross_sign(&parsed, previous)).transpose()?,
            agent_verifier: agent_verifier(&certificate)?,
            verified: Mutex::default(),
            certificate: certificate.clone(),
            files,
            issuer,
        };
        if let Some(previous) = earlier.last() {
            ca.check_succeeds(previous)?;
        }
        Ok(ca)
    }

    /// A user's own CA may have constraints or a name that would cut the fleet off. That must show before it is used.
    fn check_succeeds(&self, previous: &Self) -> Result<(), BadCa> {
        if self.issuer.is_none() {
            return Ok(());
        }
        let key = new_key()?;
        let server = self.certify_server(&[HUB_TLS_NAME.into()], &key, std::time::Duration::MAX)?;
        let mut chain = vec![self.certificate.clone(), previous.certificate.clone()];
        shipshape_transport::verify_hub(server.der(), &chain, self.fingerprint, UnixTime::now())?;
        if let Some(cross_certificate) = &self.cross_certificate {
            chain.push(cross_certificate.clone());
            shipshape_transport::verify_hub(server.der(), &chain, previous.fingerprint, UnixTime::now())?;
        }
        let agent = self.certify_agent("cluster", &key, std::time::Duration::MAX)?;
        Ok(self.verify_agent(agent.der(), UnixTime::now())?)
    }

    /// Succeeds only if this CA has itself signed the certificate, with no other CA between them.
    pub fn verify_agent(&self, certificate: &CertificateDer<'_>, now: UnixTime) -> Result<(), rustls::Error> {
        self.agent_verifier.verify_client_cert(certificate, &[], now)?;
        let mut verified = self.verified.lock();
        if verified.len() >= MOST_REMEMBERED {
            verified.clear();
        }
        verified.insert(sha256(certificate));
        Ok(())
    }

    /// Whether [`Self::verify_agent`] has lately succeeded for this very certificate. It may have expired since.
    pub(super) fn has_verified(&self, certificate: &CertificateDer<'_>) -> bool {
        self.verified.lock().contains(&sha256(certificate))
    }

    pub(super) fn certify_server(
        &self,
        names: &[String],
        key: &impl PublicKeyData,
        lifetime: std::time::Duration,
    ) -> Result<Certificate, rcgen::Error> {
        let params = params("Shipshape hub", names.to_vec(), leaf_life(lifetime))?;
        self.sign(params, ExtendedKeyUsagePurpose::ServerAuth, key)
    }

    pub(super) fn certify_agent(
        &self,
        cluster: &str,
        key: &impl PublicKeyData,
        lifetime: std::time::Duration,
    ) -> Result<Certificate, rcgen::Error> {
        self.sign(params(cluster, vec![], leaf_life(lifetime))?, ExtendedKeyUsagePurpose::ClientAuth, key)
    }

    fn sign(
        &self,
        mut params: CertificateParams,
        purpose: ExtendedKeyUsagePurpose,
        key: &impl PublicKeyData,
    ) -> Result<Certificate, rcgen::Error> {
        params.extended_key_usages = vec![purpose];
        params.use_authority_key_identifier_extension = true;
        params.signed_by(key, self.issuer.as_ref().ok_or(rcgen::Error::CouldNotParseKeyPair)?)
    }
}

pub(super) fn parse<'a>(certificate: &'a CertificateDer<'_>) -> Result<X509Certificate<'a>, BadCa> {
    x509_parser::parse_x509_certificate(certificate).map(|(_, parsed)| parsed).or(Err(BadCa::Certificate))
}

fn leaf_life(lifetime: std::time::Duration) -> Duration {
    lifetime.try_into().unwrap_or(CA_LIFE).min(CA_LIFE)
}

fn params(common_name: &str, names: Vec<String>, life: Duration) -> Result<CertificateParams, rcgen::Error> {
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.not_before = OffsetDateTime::now_utc() - BACKDATE;
    params.not_after = OffsetDateTime::now_utc() + life;
    Ok(params)
}

fn agent_verifier(ca: &CertificateDer<'static>) -> Result<Arc<dyn ClientCertVerifier>, rustls::Error> {
    let mut roots = RootCertStore::empty();
    roots.add(ca.clone())?;
    let builder = WebPkiClientVerifier::builder_with_provider(roots.into(), shipshape_transport::crypto().into());
    builder.build().map_err(|error| rustls::Error::General(error.to_string()))
}

fn cross_sign(ca: &X509Certificate<'_>, previous: &Issuer<'_, CaKey>) -> Result<CertificateDer<'static>, BadCa> {
    let mut params = params("", vec![], CA_LIFE)?;
    params.distinguished_name = subject(ca)?;
    // The path from an older CA has one such certificate for each rotation since.
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params.use_authority_key_identifier_extension = true;
    for extension in ca.extensions() {
        if let ParsedExtension::SubjectKeyIdentifier(identifier) = extension.parsed_extension() {
            params.key_identifier_method = KeyIdMethod::PreSpecified(identifier.0.to_vec());
        }
    }
    let key = SubjectPublicKeyInfo::from_der(ca.public_key().raw)?;
    Ok(params.signed_by(&key, previous)?.into())
}

/// Names are compared byte for byte, so each attribute keeps its type of string.
fn subject(ca: &X509Certificate<'_>) -> Result<DistinguishedName, BadCa> {
    let mut name = DistinguishedName::new();
    for attribute in ca.subject().iter_attributes() {
        let oid: Vec<u64> = attribute.attr_type().iter().ok_or(BadCa::Certificate)?.collect();
        let text = attribute.as_str().or(Err(BadCa::Certificate))?;
        let value = match attribute.attr_value().header.tag() {
            Tag::PrintableString => DnValue::PrintableString(text.try_into()?),
            Tag::Ia5String => DnValue::Ia5String(text.try_into()?),
            _ => DnValue::Utf8String(text.into()),
        };
        name.push(DnType::from_oid(&oid), value);
    }
    Ok(name)
}
