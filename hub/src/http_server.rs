//! Serves the HTTP port, either plainly or over TLS with a certificate that someone else renews.

#[cfg(test)]
mod tests;

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use axum::Router;
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use rustls::{
    ServerConfig,
    pki_types::{
        CertificateDer, PrivateKeyDer,
        pem::{self, PemObject},
    },
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
use shipshape_proto::v1::Check;
use shipshape_transport::TlsListener;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

/// A handshake reads the files again if they were last read longer ago than this.
const READ_AGAIN_AFTER: Duration = Duration::from_secs(1);
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// `doctor` warns this long before the certificate expires, or for the last fifth of its life if that is shorter.
const WARN_BEFORE: SignedDuration = SignedDuration::from_hours(14 * 24);

/// A certificate with its chain, and its private key, both as PEM.
#[derive(Clone, Debug)]
pub struct CertificateFiles {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

/// No variant quotes a file, since that could be the key.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CertificateError {
    #[error("cannot read {}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("--http-tls-cert-file {} must hold whole PEM certificates, the server's own first", .0.display())]
    NoCertificate(PathBuf),
    #[error("--http-tls-key-file {} must hold a whole PEM private key, with no passphrase", .0.display())]
    NoKey(PathBuf),
    #[error("the key in {} is not that of the first certificate in {}", .0.key.display(), .0.certificate.display())]
    Mismatch(CertificateFiles),
    #[error("the certificate in {} is valid only from {from} until {until}", path.display())]
    OutOfDate { path: PathBuf, from: Timestamp, until: Timestamp },
    #[error("cannot serve HTTPS with --http-tls-cert-file and --http-tls-key-file: {0}")]
    Unusable(rustls::Error),
}

fn read(path: &Path) -> Result<Vec<u8>, CertificateError> {
    let bytes = fs::read(path).map_err(|cause| CertificateError::Unreadable { path: path.into(), cause })?;
    Ok(bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&bytes).to_vec())
}

/// A certificate with its key, and the time in which it is valid.
#[derive(Clone, Debug)]
struct Pair {
    certified: Arc<CertifiedKey>,
    valid_from: Timestamp,
    expires_at: Timestamp,
}

impl Pair {
    fn of(certified: CertifiedKey) -> Option<Self> {
        let (_, certificate) = x509_parser::parse_x509_certificate(certified.cert.first()?).ok()?;
        let validity = certificate.validity();
        // A certificate that never expires has the year 9999, of which `Timestamp` lacks the last day.
        let time = |seconds| Timestamp::from_second(seconds).unwrap_or(Timestamp::MAX);
        let valid_from = time(validity.not_before.timestamp());
        let expires_at = time(validity.not_after.timestamp());
        Some(Self { certified: Arc::new(certified), valid_from, expires_at })
    }

    fn is_valid(&self) -> bool {
        (self.valid_from..=self.expires_at).contains(&Timestamp::now())
    }

    fn expires_soon(&self) -> bool {
        let lifetime = self.expires_at.duration_since(self.valid_from);
        self.expires_at.duration_since(Timestamp::now()) < WARN_BEFORE.min(lifetime / 5)
    }
}

impl CertificateFiles {
    fn load(&self) -> Result<Pair, CertificateError> {
        let no_certificate = || CertificateError::NoCertificate(self.certificate.clone());
        let chain: Result<Vec<_>, pem::Error> = CertificateDer::pem_slice_iter(&read(&self.certificate)?).collect();
        let chain = chain.ok().filter(|chain| !chain.is_empty()).ok_or_else(no_certificate)?;
        let key = PrivateKeyDer::from_pem_slice(&read(&self.key)?);
        let key = key.map_err(|_| CertificateError::NoKey(self.key.clone()))?;
        match CertifiedKey::from_der(chain, key, &shipshape_transport::crypto()) {
            Ok(certified) => Pair::of(certified).ok_or_else(no_certificate),
            Err(rustls::Error::InconsistentKeys(_)) => Err(CertificateError::Mismatch(self.clone())),
            Err(error) => Err(CertificateError::Unusable(error)),
        }
    }

    fn out_of_date(&self, pair: &Pair) -> CertificateError {
        CertificateError::OutOfDate { path: self.certificate.clone(), from: pair.valid_from, until: pair.expires_at }
    }
}

/// The HTTP port's certificate, which follows its files.
#[derive(Debug)]
pub struct HttpCertificate {
    files: CertificateFiles,
    served: Mutex<Served>,
}

#[derive(Clone, Debug)]
struct Served {
    pair: Pair,
    read_at: Instant,
    /// Why the files could not be used when they were last read. A fault is logged only once.
    fault: Option<String>,
}

impl HttpCertificate {
    /// An expired certificate does not stop the hub, whose other port must go on serving agents and halts.
    pub fn open(files: &CertificateFiles) -> Result<Arc<Self>, CertificateError> {
        let pair = files.load()?;
        if !pair.is_valid() {
            tracing::warn!(error = %files.out_of_date(&pair), "browsers will refuse the HTTP port's certificate");
        }
        let served = Served { pair, read_at: Instant::now(), fault: None };
        Ok(Arc::new(Self { files: files.clone(), served: Mutex::new(served) }))
    }

    /// When the certificate that is being served expires.
    pub fn expires_at(&self) -> Timestamp {
        self.served_at(Instant::now()).pair.expires_at
    }

    /// What `shipshape doctor` says of the certificate.
    pub fn check(&self) -> Check {
        const NAME: &str = "console certificate";
        const RENEW: &str = "renew the files of --http-tls-cert-file and --http-tls-key-file";
        let Served { pair, fault, .. } = self.served_at(Instant::now());
        let detail = format!("the one in use is valid from {} until {}", pair.valid_from, pair.expires_at);
        if !pair.is_valid() {
            Check::failed(NAME, format!("browsers refuse it, because {detail}"), RENEW)
        } else if let Some(fault) = fault {
            Check::warning(NAME, format!("{fault}; {detail}"), RENEW)
        } else if pair.expires_soon() {
            Check::warning(NAME, format!("it expires soon, at {}", pair.expires_at), RENEW)
        } else {
            Check::ok(NAME, format!("valid until {}", pair.expires_at))
        }
    }

    /// While the files are missing, half written, of different pairs or out of date, the last good pair stays.
    fn served_at(&self, now: Instant) -> Served {
        let mut served = self.served.lock();
        if now.duration_since(served.read_at) < READ_AGAIN_AFTER {
            return served.clone();
        }
        served.read_at = now;
        match self.successor_of(&served.pair) {
            Ok(pair) => {
                if pair.certified.cert != served.pair.certified.cert {
                    tracing::info!(expires_at = %pair.expires_at, "the HTTP port has a new certificate");
                }
                served.pair = pair;
                served.fault = None;
            }
            Err(error) => {
                let fault = Some(error.to_string());
                if fault != served.fault {
                    tracing::warn!(%error, "the HTTP port keeps its last good certificate");
                }
                served.fault = fault;
            }
        }
        served.clone()
    }

    fn successor_of(&self, current: &Pair) -> Result<Pair, CertificateError> {
        let pair = self.files.load()?;
        // One that is about to become valid is better than one that has expired.
        let is_improvement = !current.is_valid() && pair.expires_at > current.expires_at;
        if pair.is_valid() || is_improvement { Ok(pair) } else { Err(self.files.out_of_date(&pair)) }
    }
}

impl ResolvesServerCert for HttpCertificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.served_at(Instant::now()).pair.certified)
    }
}

pub fn acceptor(certificate: Arc<HttpCertificate>) -> Result<TlsAcceptor, CertificateError> {
    let mut config = ServerConfig::builder_with_provider(Arc::new(shipshape_transport::crypto()))
        .with_safe_default_protocol_versions()
        .map_err(CertificateError::Unusable)?
        .with_no_client_auth()
        .with_cert_resolver(certificate);
    config.alpn_protocols = vec![b"http/1.1".into()];
    Ok(Arc::new(config).into())
}

pub async fn serve(socket: TcpListener, acceptor: Option<TlsAcceptor>, router: Router) -> io::Result<()> {
    let Some(acceptor) = acceptor else { return axum::serve(socket, router).await };
    axum::serve(TlsListener::new(socket, acceptor), router).await
}
