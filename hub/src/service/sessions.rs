//! Which replica has each cluster's control session, and how it learns of changes.

#[cfg(test)]
mod tests;

use std::{
    collections::{HashMap, HashSet},
    ops::RangeInclusive,
};

use ring::digest::SHA256_OUTPUT_LEN;
use shipshape_proto::v1::{HaltOrder, Hello};
use shipshape_transport::trace;
use uuid::Uuid;

use super::{Service, Subject, audit::HUB};
pub use crate::db::{
    Share,
    sessions::{ClusterOrders, FleetListener, NewSession, SessionId},
};
use crate::{
    db::{self, PgConnection, halts::Order},
    error::CallResult,
};

/// No budget allows an offline rate outside this range, so an agent that reports one is taken to have none.
const OFFLINE_RATES: RangeInclusive<f64> = 0.0..=1e6;

/// The hub halts an agent whose protocol version is lower. Agents of version 0 would ignore freezes.
const OLDEST_SERVED_VERSION: u32 = 1;

impl ClusterOrders {
    pub fn halt_order(&self) -> HaltOrder {
        HaltOrder {
            serial: self.halt_serial as u64,
            halt_id: self.halt_id.clone(),
            traceparent: self.halt_traceparent.clone(),
            generation: self.generation as u64,
            needs_adoption: self.needs_adoption,
        }
    }
}

impl NewSession {
    pub fn greeted_by(hello: &Hello, cluster_id: i32, id: Uuid) -> Self {
        let reported_rate = hello.offline_deletions_per_second;
        Self {
            cluster_id,
            id,
            agent_version: db::name(&hello.agent_version),
            is_outdated: hello.protocol_version < OLDEST_SERVED_VERSION,
            generation_id: hello.accepted.as_ref().map(|generation| db::name(&generation.id)),
            offline_rate: if OFFLINE_RATES.contains(&reported_rate) { reported_rate } else { 0.0 },
            halt_id: (!hello.halt_id.is_empty()).then(|| db::name(&hello.halt_id)),
            ca_fingerprint: hello.ca_fingerprint.iter().copied().take(SHA256_OUTPUT_LEN).collect(),
        }
    }
}

impl Service {
    /// The same service, limited to a share of the database's connections.
    pub fn within_share(&self, share: Share) -> Self {
        Self { pool: self.pool.within_share(share), ..self.clone() }
    }

    /// Takes every connection of a share.
    #[cfg(test)]
    pub async fn exhaust(&self, share: Share) -> Vec<Box<PgConnection>> {
        let pool = self.pool.within_share(share);
        futures::future::try_join_all((0..share.connections()).map(|_| pool.acquire())).await.unwrap()
    }

    /// The replica's clusters count as connected for as long as the listener lives.
    pub async fn listen(&self, replica: i32) -> sqlx::Result<FleetListener> {
        FleetListener::connect(&self.pool, replica).await
    }

    /// Makes `session` the cluster's one session, and notes whether its agent holds a generation or a halt from another
    /// database. A cluster whose agent is too old to be served is halted in the orders that this returns.
    pub async fn open_session(
        &self,
        cluster_id: i32,
        session: Uuid,
        replica: i32,
        hello: &Hello,
    ) -> CallResult<ClusterOrders> {
        let session = NewSession::greeted_by(hello, cluster_id, session);
        let mut tx = self.pool.begin().await?;
        super::savings::note_return(&mut tx, cluster_id).await?;
        db::sessions::open(&mut *tx, replica, &[&session]).await?;
        db::sessions::take_over_halts(&mut *tx, &[&session]).await?;
        db::ca::note_clusters(&mut *tx, &[&session]).await?;
        if session.is_outdated {
            halt_for_upgrade(&mut tx, cluster_id, hello.protocol_version).await?;
        } else {
            db::sessions::clear_needs_upgrade(&mut *tx, cluster_id).await?;
        }
        let mut orders = db::sessions::orders(&mut *tx, replica, &[cluster_id]).await?;
        let orders = orders.pop().ok_or(sqlx::Error::RowNotFound)?;
        db::sessions::wake_replicas_for(&mut *tx, &[cluster_id]).await?;
        tx.commit().await?;
        Ok(orders)
    }

    /// Opens many sessions in one transaction, and returns their orders in the same order. A session gets `None`, and is
    /// left for [`Self::open_session`], if its agent is or was outdated, if it has been away for so long that its savings
    /// have lapsed, or if an earlier one of `sessions` is for the same cluster.
    pub async fn open_routine_sessions(
        &self,
        replica: i32,
        sessions: &[&NewSession],
    ) -> sqlx::Result<Vec<Option<ClusterOrders>>> {
        let mut routine = sessions.to_vec();
        routine.retain(|session| !session.is_outdated);
        let candidate_ids = Vec::from_iter(routine.iter().map(|session| session.cluster_id));
        let mut tx = self.pool.begin().await?;
        let cluster_ids = db::sessions::lock_routine(&mut tx, &candidate_ids).await?;
        let mut unopened: HashSet<i32> = cluster_ids.iter().copied().collect();
        routine.retain(|session| unopened.remove(&session.cluster_id));

        let mut orders_by_session = HashMap::new();
        if !routine.is_empty() {
            db::sessions::open(&mut *tx, replica, &routine).await?;
            db::sessions::take_over_halts(&mut *tx, &routine).await?;
            db::ca::note_clusters(&mut *tx, &routine).await?;
            let orders = db::sessions::orders(&mut *tx, replica, &cluster_ids).await?;
            orders_by_session.extend(orders.into_iter().map(|orders| (orders.session_id, orders)));
            db::sessions::wake_replicas_for(&mut *tx, &cluster_ids).await?;
        }
        tx.commit().await?;
        Ok(sessions.iter().map(|session| orders_by_session.remove(&session.id)).collect())
    }

    pub async fn close_sessions(&self, sessions: &[SessionId]) -> sqlx::Result<()> {
        db::sessions::close(&self.pool, sessions).await
    }

    /// Keeps the last contact of this replica's clusters recent, in case it dies without closing their sessions.
    pub async fn note_contact(&self, replica: i32) -> sqlx::Result<()> {
        db::sessions::note_contact(&self.pool, replica).await
    }

    /// The orders for every session that the database says `replica` has.
    pub async fn orders_for_replica(&self, replica: i32) -> sqlx::Result<Vec<ClusterOrders>> {
        db::sessions::all_orders(&self.pool, replica).await
    }

    /// Works as [`Self::orders_for_replica`] does, for only these clusters.
    pub async fn orders_for_clusters(&self, replica: i32, cluster_ids: &[i32]) -> sqlx::Result<Vec<ClusterOrders>> {
        db::sessions::orders(&self.pool, replica, cluster_ids).await
    }
}

/// Halts a cluster whose agent the hub cannot serve. Doing so again changes nothing. The transaction must have
/// locked the cluster's row, so that no resume comes between the mark and the halt.
async fn halt_for_upgrade(tx: &mut PgConnection, cluster_id: i32, protocol_version: u32) -> sqlx::Result<()> {
    db::halts::mark(tx, &[cluster_id], Order::Halt, &trace::current()).await?;
    if let Some(name) = db::sessions::set_needs_upgrade(&mut *tx, cluster_id).await? {
        let detail = format!(
            "its agent needs an upgrade: it has protocol version {protocol_version}, \
             and the hub serves {OLDEST_SERVED_VERSION} and later"
        );
        Subject::cluster(&name).note(tx, HUB, "halt", &detail).await?;
    }
    Ok(())
}
