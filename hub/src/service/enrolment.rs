//! How a cluster comes to be bound to its name and its key, and how it is known again.

#[cfg(test)]
pub mod tests;

use shipshape_crds::selector::Labels;

use super::{Service, Subject, audit::AGENT};
pub use crate::db::enrolment::{ClaimedKey, Cluster, NewestAdvice};
use crate::{
    db::{
        self,
        enrolment::{Identity, JoinToken},
    },
    error::CallResult,
    pki::Peer,
    refusal::Refusal,
};

impl From<&Peer> for ClaimedKey {
    fn from(peer: &Peer) -> Self {
        Self { cluster: db::name(&peer.cluster), key_hash: peer.key }
    }
}

impl Service {
    /// Spends a join token, and binds its cluster to `uid` and `key_hash`. Returns the cluster's name.
    pub async fn enrol(&self, token_hash: &[u8], uid: &str, key_hash: &[u8]) -> CallResult<String> {
        let identity = Identity { uid, key_hash };
        let mut tx = self.pool.begin().await?;
        let token = db::enrolment::lock_join_token(&mut tx, token_hash).await?;
        let token = token.ok_or_else(|| bad_token("the hub does not know this join token"))?;
        check_token(&token, identity)?;
        if let Some(other) = db::enrolment::other_name(&mut *tx, uid, token.cluster_id).await? {
            let message = format!("this cluster has already enrolled as {other}; to rename it, first remove that one");
            return Err(Refusal::permission_denied(message).into());
        }
        db::enrolment::spend_join_token(&mut *tx, token.cluster_id, identity).await?;
        let detail = format!("kube-system is {uid}");
        Subject::cluster(&token.cluster_name).note(&mut *tx, AGENT, "cluster enrol", &detail).await?;
        db::sessions::wake_replicas_for(&mut *tx, &[token.cluster_id]).await?;
        tx.commit().await?;
        Ok(token.cluster_name)
    }

    /// The certificate's cluster, if its key is the one that the cluster last enrolled with.
    pub async fn enrolled(&self, peer: &Peer) -> CallResult<Cluster> {
        let cluster = db::enrolment::find(&self.pool, &peer.cluster, &peer.key).await?;
        Ok(cluster.ok_or_else(|| unknown_key(&peer.cluster))?)
    }

    /// Looks up many certificates at once. One that [`Self::enrolled`] would refuse gets `None`.
    pub async fn find_enrolled(&self, claims: &[ClaimedKey]) -> sqlx::Result<Vec<Option<Cluster>>> {
        db::enrolment::find_each(&self.pool, claims).await
    }

    /// The id of the certificate's cluster, and the serial of its newest advice.
    pub async fn newest_advice(&self, peer: &Peer) -> CallResult<NewestAdvice> {
        let advice = db::enrolment::newest_advice(&self.pool, &peer.cluster, &peer.key).await?;
        Ok(advice.ok_or_else(|| unknown_key(&peer.cluster))?)
    }

    /// Whether a cluster was removed, and has not enrolled again since.
    pub async fn was_removed(&self, peer: &Peer, uid: &str) -> sqlx::Result<bool> {
        db::enrolment::was_removed(&self.pool, Identity { uid, key_hash: &peer.key }).await
    }

    /// Works as [`Self::enrolled`] does, but registers a cluster that this database has never heard of, as one that
    /// needs adoption. That spares a new token for each cluster when the database is lost and the CA is not.
    pub async fn recognise(&self, peer: &Peer, uid: &str) -> CallResult<Cluster> {
        let name = &peer.cluster;
        if let Some(cluster) = db::enrolment::find(&self.pool, name, &peer.key).await? {
            return Ok(cluster);
        }
        let identity = Identity { uid, key_hash: &peer.key };
        let mut change = self.begin_change().await?;
        if db::enrolment::is_known(&mut *change.tx, name, identity).await? {
            return Err(unknown_key(name).into());
        }
        // An operator may have added the name again already, with labels.
        let before = db::clusters::labels(&mut *change.tx, name).await?;
        let labels = match &before {
            Some(before) => before.clone(),
            None => change.with_declared_labels(name, &Labels::new()).await?,
        };
        let id = change.set_labels(name, &labels).await?;
        change.lock_cluster(id).await?;
        db::enrolment::bind_stranger(&mut *change.tx, id, identity).await?;
        let detail = "with a certificate from another database";
        Subject::cluster(name).note(&mut *change.tx, AGENT, "cluster return", detail).await?;
        change.commit().await?;
        Ok(Cluster { id, name: name.clone(), uid: uid.into() })
    }
}

/// The key that used a token may use it again, in case the answer was lost.
fn check_token(token: &JoinToken, identity: Identity<'_>) -> Result<(), Refusal> {
    if token.used_by.as_deref().is_some_and(|key_hash| key_hash != identity.key_hash) {
        return Err(bad_token("this join token has been used"));
    }
    if token.is_expired {
        return Err(bad_token("this join token has expired"));
    }
    if token.cluster_uid.as_deref().is_some_and(|uid| uid != identity.uid) {
        let name = &token.cluster_name;
        return Err(Refusal::permission_denied(format!(
            "the name {name} belongs to another cluster; if that one is gone, run `shipshape cluster remove {name}`"
        )));
    }
    Ok(())
}

fn bad_token(cause: &str) -> Refusal {
    Refusal::permission_denied(format!("{cause}; `shipshape cluster add` makes a new one"))
}

fn unknown_key(name: &str) -> Refusal {
    Refusal::permission_denied(format!(
        "the hub has no cluster {name} with this agent's key; give the agent a new token from \
         `shipshape cluster add {name} --rejoin`"
    ))
}
