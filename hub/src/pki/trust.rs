//! The CAs of one replica at one moment, and what it therefore signs, serves and accepts.

use std::sync::Arc;

use rustls::pki_types::{CertificateDer, UnixTime};
use shipshape_transport::to_pem;

use super::{ca::Ca, folder::file_name};

#[derive(Clone)]
pub struct Trust {
    /// Every CA in order, retired ones too. It always has the active one.
    pub(super) cas: Vec<Arc<Ca>>,
    /// The number of the CA that signs. It never falls.
    pub(super) active: usize,
    /// Every CA before this one is retired. It never falls, and never passes `active`.
    pub(super) oldest_trusted: usize,
    /// What is wrong with the folder.
    pub trouble: Option<String>,
    /// Whether the other replicas sign with a CA that this one lacks.
    pub is_left_behind: bool,
}

impl Trust {
    pub fn cas(&self) -> &[Arc<Ca>] {
        &self.cas
    }

    pub fn active(&self) -> &Ca {
        &self.cas[self.active - 1]
    }

    pub fn oldest_trusted(&self) -> &Ca {
        &self.cas[self.oldest_trusted - 1]
    }

    pub fn is_retired(&self, number: usize) -> bool {
        number < self.oldest_trusted
    }

    /// Whether a new CA signs, and an old one has yet to be retired.
    pub fn is_moving(&self) -> bool {
        self.oldest_trusted < self.active
    }

    pub fn number_of(&self, fingerprint: &[u8]) -> Option<usize> {
        self.cas.iter().find(|ca| ca.fingerprint == fingerprint).map(|ca| ca.number)
    }

    /// The number of the CA that signed an agent's certificate, which may be a retired one.
    pub fn issuer_of(&self, certificate: &CertificateDer<'_>, now: UnixTime) -> Result<usize, rustls::Error> {
        let mut verdict = Err(rustls::CertificateError::UnknownIssuer.into());
        for ca in self.cas.iter().rev() {
            verdict = ca.verify_agent(certificate, now).map(|()| ca.number);
            if verdict.is_ok() {
                break;
            }
        }
        verdict
    }

    /// Works as [`Self::issuer_of`] does, but does not check a signature again that the handshake has checked. The caller
    /// must see to the certificate's expiry.
    pub fn issuer_of_unexpired(&self, certificate: &CertificateDer<'_>) -> Result<usize, rustls::Error> {
        match self.cas.iter().rfind(|ca| ca.has_verified(certificate)) {
            Some(ca) => Ok(ca.number),
            None => self.issuer_of(certificate, UnixTime::now()),
        }
    }

    /// What follows the server's certificate for agents and for `shipshape`: the active CA, and a path to it from each
    /// earlier one. A peer pins a fingerprint, so it must find its CA's certificate here.
    pub(super) fn chain_from_every_ca(&self) -> Vec<CertificateDer<'static>> {
        let mut chain = vec![];
        for ca in self.cas[..self.active].iter().rev() {
            chain.push(ca.certificate.clone());
            let Some(cross_certificate) = &ca.cross_certificate else { break };
            chain.push(cross_certificate.clone());
        }
        chain
    }

    /// The `ca` of a client's configuration. `shipshape` trusts only the first certificate, which is the active CA's. Other
    /// gRPC clients trust them all, and are served by the oldest until that is retired.
    ///
    /// The CAs above an intermediate are left out, since a client that had them would trust all that they sign.
    pub fn bundle(&self) -> String {
        self.cas[self.oldest_trusted - 1..self.active].iter().rev().map(|ca| to_pem(&ca.certificate)).collect()
    }

    /// The key files that have been removed, and without which a peer that pins CA `number` cannot be led to the active one.
    pub fn removed_keys_since(&self, number: usize) -> Vec<String> {
        let on_the_way = self.cas[..self.active].iter().filter(|ca| ca.number >= number);
        on_the_way.filter(|ca| ca.files.key.is_none()).map(|ca| file_name(ca.number, "key")).collect()
    }

    /// The bundle for a client that has stored the CAs with these fingerprints, if it needs another. A client that is
    /// ahead of this replica gets none, so no client is ever led back.
    pub fn newer_bundle(&self, stored: &[[u8; 32]]) -> Option<String> {
        let pinned = self.number_of(stored.first()?)?;
        let is_retired =
            |fingerprint: &[u8; 32]| self.number_of(fingerprint).is_some_and(|number| self.is_retired(number));
        let is_outdated = pinned < self.active || (pinned == self.active && stored.iter().any(is_retired));
        if !is_outdated {
            return None;
        }
        Some(self.bundle()).filter(|bundle| shipshape_transport::fingerprints(bundle) != stored)
    }
}
