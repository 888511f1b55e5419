//! Gets the agent a certificate from the hub, renews it, and connects with it. A renewal also moves the agent to a new CA.

use std::{convert::Infallible, sync::atomic::Ordering, time::Duration};

use rcgen::{CertificateParams, KeyPair};
use shipshape_proto::v1::{EnrolRequest, RenewRequest};
use shipshape_transport::{JoinToken, connect_lazily, endpoint, error_chain};
use tonic::Code;

use super::{
    Client, Connection, Link,
    identity::{Enrolment, Identity},
};
use crate::{error::Error, policies, retry::Retry};

const CALL_DEADLINE: Duration = Duration::from_secs(15);
/// A long sleep is cut up, so that it follows corrections to the clock.
const LONGEST_SLEEP: Duration = Duration::from_secs(3600);
/// How often a standby that forwards no records looks for the leader's identity.
const SHARE_EVERY: Duration = Duration::from_secs(3);

fn signing_request(key_pem: &str) -> Result<String, rcgen::Error> {
    CertificateParams::default().serialize_request(&KeyPair::from_pem(key_pem)?)?.pem()
}

/// What is to be done next about the identity.
enum Step {
    Store(Box<Identity>),
    Retry(String),
    Sleep(Duration),
}

impl Step {
    fn store_enrolment(enrolment: Enrolment) -> Self {
        Self::Store(Box::new(Identity { next_key_pem: None, enrolment: Some(enrolment) }))
    }
}

impl Link {
    /// For the leader: enrols with the join token if that is a new one, and keeps the certificate fresh.
    pub async fn keep_identity(&self) -> Result<Infallible, Error> {
        let mut secret = Identity::secret(&self.context.config, &self.context.api);
        let mut retry = Retry::new("get a certificate");
        let mut token = self.context.config.join_token.as_ref();
        let mut superseded_ca = self.superseded_ca.subscribe();
        loop {
            superseded_ca.mark_unchanged();
            let identity = secret.read().await?.unwrap_or_default();
            let old = identity.enrolment.clone();
            token = token.filter(|token| old.as_ref().is_none_or(|old| old.token_hash != token.hash()));
            let step = match (token, &old) {
                (None, None) => return Err(Error::NotEnrolled),
                (None, Some(enrolment)) => self.renew(enrolment).await?,
                (Some(new), _) => match self.enrol(identity, new).await {
                    Err(Error::Enrol(cause)) if old.is_some() => {
                        tracing::warn!("cannot use the new join token, so the agent keeps its identity: {cause}");
                        token = None;
                        continue;
                    }
                    step => step?,
                },
            };
            // While a new identity is on its way, the old one is not put to use.
            if let (Some(enrolment), Step::Retry(_) | Step::Sleep(_)) = (&old, &step) {
                self.connect_as(enrolment)?;
            }
            match step {
                Step::Store(identity) => {
                    if let Err(error) = secret.write(&identity).await {
                        retry.after_at_least(error.retry_after, error.message).await;
                    }
                }
                Step::Retry(cause) => retry.after(cause).await,
                Step::Sleep(time) => {
                    let _ = tokio::time::timeout(time.min(LONGEST_SLEEP), superseded_ca.changed()).await;
                }
            }
        }
    }

    /// Returns once the cluster has an identity.
    pub async fn enrolled(&self) {
        let _ = self.connection.subscribe().wait_for(Option::is_some).await;
    }

    /// Each enrolment has a new key, so that enrolling again is the cure for a key that has leaked.
    async fn enrol(&self, identity: Identity, token: &JoinToken) -> Result<Step, Error> {
        let Some(key_pem) = identity.next_key_pem else {
            // With rcgen's default, P-384, a fleet's handshakes would take the hub many times as long.
            let next_key_pem = Some(KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?.serialize_pem());
            return Ok(Step::Store(Box::new(Identity { next_key_pem, ..identity })));
        };
        let ca_fingerprint = identity.enrolment.as_ref().map_or(token.ca_fingerprint, |old| old.ca_for(token));
        let channel = connect_lazily(endpoint(&self.address, ca_fingerprint, None)?.timeout(CALL_DEADLINE));
        let request = EnrolRequest {
            join_token: token.reveal(),
            csr_pem: signing_request(&key_pem)?,
            cluster_uid: self.cluster_uid.clone(),
            cluster_name: self.context.config.cluster_name.clone().unwrap_or_default(),
        };
        let response = match Client::new(channel).enrol(request).await {
            Ok(response) => response.into_inner(),
            Err(status) if matches!(status.code(), Code::PermissionDenied | Code::InvalidArgument) => {
                return Err(Error::Enrol(error_chain(&status)));
            }
            Err(status) => return Ok(Step::Retry(error_chain(&status))),
        };
        tracing::info!(cluster = response.cluster, "enrolled");
        policies::forget_generation_if_empty(&self.context.api, &self.context.config).await?;
        let mut enrolment = Enrolment {
            cluster: response.cluster,
            key_pem,
            certificate_pem: response.certificate_pem,
            issued: self.context.api.now(),
            lifetime_seconds: response.lifetime_seconds.try_into().unwrap_or(u32::MAX),
            ca_fingerprint,
            former_cas: identity.enrolment.map(|old| old.former_cas).unwrap_or_default(),
            token_hash: token.hash(),
        };
        enrolment.move_to_ca(&response.ca_fingerprint);
        Ok(Step::store_enrolment(enrolment))
    }

    /// The key stays, so a hub that is restored from a backup still knows it.
    async fn renew(&self, old: &Enrolment) -> Result<Step, Error> {
        let issued = self.context.api.now();
        let is_superseded = *self.superseded_ca.borrow() == Some(old.ca_fingerprint);
        let time_until_due = Duration::try_from(issued.duration_until(old.renewal_due())).ok();
        if let Some(wait) = time_until_due.filter(|_| !is_superseded) {
            return Ok(Step::Sleep(wait));
        }
        let channel = connect_lazily(old.endpoint(&self.address)?.timeout(CALL_DEADLINE));
        Ok(match Client::new(channel).renew(RenewRequest { csr_pem: signing_request(&old.key_pem)? }).await {
            Ok(response) => {
                let new = response.into_inner();
                let lifetime_seconds = new.lifetime_seconds.clamp(3, u32::MAX.into()) as u32;
                let mut enrolment =
                    Enrolment { certificate_pem: new.certificate_pem, issued, lifetime_seconds, ..old.clone() };
                enrolment.move_to_ca(&new.ca_fingerprint);
                if enrolment.ca_fingerprint != old.ca_fingerprint {
                    tracing::info!("moving to the hub's new CA");
                } else if time_until_due.is_some() {
                    return Ok(Step::Retry("this replica of the hub does not sign with the new CA yet".into()));
                }
                tracing::info!("renewed the certificate");
                Step::store_enrolment(enrolment)
            }
            Err(_) if issued > old.expiry() => Step::Retry(format!(
                "the last one expired at {:.0}; start the agent with a token from `shipshape cluster add {} --rejoin`",
                old.expiry(),
                old.cluster
            )),
            Err(status) => Step::Retry(error_chain(&status)),
        })
    }

    fn connect_as(&self, enrolment: &Enrolment) -> Result<(), Error> {
        let has_certificate = |connection: &Connection| connection.certificate_pem == enrolment.certificate_pem;
        if self.connection.borrow().as_ref().is_some_and(has_certificate) {
            return Ok(());
        }
        let channel = connect_lazily(enrolment.endpoint(&self.address)?);
        self.context.metrics.set_expiry(enrolment.expiry());
        *self.expiry.lock() = Some(enrolment.expiry());
        let certificate_pem = enrolment.certificate_pem.clone();
        let ca_fingerprint = enrolment.ca_fingerprint;
        self.connection.send_replace(Some(Connection { certificate_pem, ca_fingerprint, channel }));
        Ok(())
    }

    /// A standby has the leader's identity too, so that it can drain a journal that it wrote as a leader.
    pub(super) async fn share_identity(&self) -> Infallible {
        loop {
            tokio::time::sleep(SHARE_EVERY).await;
            // The leader may have moved to a new CA, so a stream that has opened since may lead to a holder of the old key.
            let has_reconnected = self.has_reconnected.swap(false, Ordering::Relaxed);
            if self.context.lease.is_held() || (self.forwarding.get() != 0 && !has_reconnected) {
                continue;
            }
            if let Err(error) = self.connect_as_stored().await {
                tracing::warn!(error = error_chain(&error), "cannot drain the journal");
            }
        }
    }

    async fn connect_as_stored(&self) -> Result<(), Error> {
        match Enrolment::read(&self.context.config, &self.context.api).await? {
            Some(enrolment) => self.connect_as(&enrolment),
            None => Ok(()),
        }
    }
}
