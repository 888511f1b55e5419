//! Which replica has each cluster's control session, and the connection on which a replica hears of changes.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use futures::FutureExt;
use sqlx::{
    PgExecutor,
    postgres::{PgListener, PgNotification, PgPoolOptions},
};
use uuid::Uuid;

use super::{PgConnection, Pool, columns::column};

/// The first key of each replica's advisory lock. The view `connected_clusters` has the same number.
const REPLICA_LOCKS: i32 = 21_331;

const PING_EVERY: Duration = Duration::from_secs(4);
const PING_WITHIN: Duration = Duration::from_secs(10);

/// A notification on this channel has the ids of the clusters whose orders may have changed, with commas between them. An
/// empty one is about every cluster.
const ORDERS_CHANNEL: &str = "fleet";
/// A notification on this channel has the id of one cluster. Triggers send them.
const ADVICE_CHANNEL: &str = "advice";
/// A notification has fewer than 8,000 bytes, and an id with its comma takes up to 11.
const MOST_NAMED_CLUSTERS: usize = 700;

/// Has every replica read these clusters' orders again, when the transaction commits. If there are none or very many, it
/// reads the orders of all.
pub async fn wake_replicas_for(executor: impl PgExecutor<'_>, cluster_ids: &[i32]) -> sqlx::Result<()> {
    let named = if cluster_ids.len() <= MOST_NAMED_CLUSTERS { cluster_ids } else { &[] };
    sqlx::query!("SELECT FROM pg_notify($1, array_to_string($2::integer[], ','))", ORDERS_CHANNEL, named)
        .execute(executor)
        .await?;
    Ok(())
}

/// What a replica must read again.
#[derive(Debug, Default, PartialEq)]
pub struct Changes {
    /// The ids of clusters whose orders may have changed.
    pub orders: BTreeSet<i32>,
    /// The orders of any other cluster may have changed too.
    pub has_unnamed_orders: bool,
    /// The ids of the clusters whose advice or key may have changed.
    pub advice: BTreeSet<i32>,
}

impl Changes {
    fn add(&mut self, notification: &PgNotification) {
        let cluster_ids = notification.payload().split(',').filter_map(|id| id.parse::<i32>().ok());
        if notification.channel() == ADVICE_CHANNEL {
            self.advice.extend(cluster_ids);
        } else {
            self.orders.extend(cluster_ids);
            self.has_unnamed_orders |= notification.payload().is_empty();
        }
    }
}

/// A connection that hears of changes, and whose lock shows other replicas that this one lives.
pub struct FleetListener {
    listener: PgListener,
    last_ping: Instant,
}

impl FleetListener {
    pub async fn connect(pool: &Pool, replica: i32) -> sqlx::Result<Self> {
        // The listener has a pool of its own, so that no other query inherits its lock or its time-out.
        let options = (*pool.connect_options()).clone();
        let own_pool = PgPoolOptions::new().max_connections(1).connect_lazy_with(options);
        let mut listener = PgListener::connect_with(&own_pool).await?;
        listener.eager_reconnect(false);
        listener.listen_all([ORDERS_CHANNEL, ADVICE_CHANNEL]).await?;
        sqlx::query!(
            "SELECT pg_advisory_lock_shared($1, $2), set_config('idle_session_timeout', '20s', false)",
            REPLICA_LOCKS,
            replica
        )
        .fetch_all(&mut listener)
        .await?;
        Ok(Self { listener, last_ping: Instant::now() })
    }

    /// Waits for a change. It fails if the connection is lost, where `PgListener::recv` would quietly make another
    /// without the lock.
    pub async fn changed(&mut self) -> sqlx::Result<Changes> {
        let mut changes = Changes::default();
        changes.add(&self.listener.try_recv().await?.ok_or(sqlx::Error::PoolClosed)?);
        // Taking all that has arrived lets one query serve a burst of changes.
        while let Some(next) = self.listener.try_recv().now_or_never() {
            changes.add(&next?.ok_or(sqlx::Error::PoolClosed)?);
        }
        Ok(changes)
    }

    /// PostgreSQL ends the connection, and so frees the lock, 20 s after this is last called.
    pub async fn keep_alive(&mut self) -> sqlx::Result<()> {
        if self.last_ping.elapsed() > PING_EVERY {
            self.ping().await?;
        }
        Ok(())
    }

    pub async fn ping(&mut self) -> sqlx::Result<()> {
        let answer = sqlx::query_scalar!("SELECT 1 AS one").fetch_all(&mut self.listener);
        tokio::time::timeout(PING_WITHIN, answer).await.map_err(|_| sqlx::Error::PoolTimedOut)??;
        self.last_ping = Instant::now();
        Ok(())
    }
}

/// Whether this server has the lock that a replica's [`FleetListener`] takes.
pub async fn is_replica_listening(executor: impl PgExecutor<'_>, replica: i32) -> sqlx::Result<bool> {
    sqlx::query_scalar!(
        r#"SELECT EXISTS (
               SELECT FROM pg_locks
               WHERE locktype = 'advisory' AND classid = $1::integer::oid AND objid = $2::integer::oid
                 AND objsubid = 2 AND granted AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
           ) AS "is_listening!""#,
        REPLICA_LOCKS,
        replica,
    )
    .fetch_one(executor)
    .await
}

/// Its text must be safe to store.
pub struct NewSession {
    pub cluster_id: i32,
    pub id: Uuid,
    pub agent_version: String,
    pub is_outdated: bool,
    /// The id of the generation that the agent holds, if it holds one.
    pub generation_id: Option<String>,
    /// The deletions a second that this generation allows the agent while it is out of contact.
    pub offline_rate: f64,
    /// The halt that the agent is under, if any.
    pub halt_id: Option<String>,
    /// The CA that the agent pins. It is empty for an agent that cannot follow a rotation.
    pub ca_fingerprint: Vec<u8>,
}

/// Of these clusters, locks and returns those that need no upgrade, and whose savings have not lapsed. Rows are locked
/// in order of id, as a halt locks them.
pub async fn lock_routine(tx: &mut PgConnection, cluster_ids: &[i32]) -> sqlx::Result<Vec<i32>> {
    sqlx::query_scalar!(
        "SELECT id FROM clusters
         WHERE id = ANY($1) AND NOT needs_upgrade
           AND coalesce(saving_horizon(last_contact) >= micros(now())::float8 / 1000000, true)
         ORDER BY id FOR NO KEY UPDATE",
        cluster_ids
    )
    .fetch_all(tx)
    .await
}

/// Makes each of these its cluster's one session. If an agent holds a generation that this database never made, its
/// cluster needs adoption, unless an operator has already adopted that very generation.
pub async fn open(executor: impl PgExecutor<'_>, replica: i32, sessions: &[&NewSession]) -> sqlx::Result<()> {
    sqlx::query!(
        "WITH new AS MATERIALIZED (
             SELECT t.*, coalesce(
                 (SELECT number FROM generations g WHERE g.cluster_id = t.cluster_id AND g.id = t.held_uuid),
                 (SELECT number FROM past_generations g WHERE g.id = t.held_uuid)
             ) AS known
             FROM unnest($2::integer[], $3::uuid[], $4::text[], $5::text[], $6::uuid[], $7::float8[])
                  AS t (cluster_id, session, version, held, held_uuid, offline)
         )
         UPDATE clusters SET session_id = session, session_replica = $1, agent_version = version, has_reported = false,
             last_contact = now(), accepted_generation = coalesce(known, 0),
             foreign_generation = CASE WHEN known IS NULL THEN held END,
             foreign_offline = CASE WHEN known IS NULL THEN offline ELSE 0 END,
             adopted = coalesce(adopted AND foreign_generation = held, false)
         FROM new WHERE id = cluster_id",
        replica,
        &column(sessions, |session| session.cluster_id),
        &column(sessions, |session| session.id),
        column(sessions, |session| &session.agent_version) as _,
        column(sessions, |session| session.generation_id.as_deref()) as _,
        column(sessions, |session| session.generation_id.as_ref()?.parse::<Uuid>().ok()) as _,
        &column(sessions, |session| session.offline_rate),
    )
    .execute(executor)
    .await?;
    Ok(())
}

/// Notes that the hub cannot serve the cluster's agent. Returns the cluster's name, unless that was already noted.
pub async fn set_needs_upgrade(executor: impl PgExecutor<'_>, cluster_id: i32) -> sqlx::Result<Option<String>> {
    sqlx::query_scalar!(
        "UPDATE clusters SET needs_upgrade = true WHERE id = $1 AND NOT needs_upgrade RETURNING name",
        cluster_id
    )
    .fetch_optional(executor)
    .await
}

pub async fn clear_needs_upgrade(executor: impl PgExecutor<'_>, cluster_id: i32) -> sqlx::Result<()> {
    sqlx::query!("UPDATE clusters SET needs_upgrade = false WHERE id = $1 AND needs_upgrade", cluster_id)
        .execute(executor)
        .await?;
    Ok(())
}

/// Halts each cluster whose agent is under a halt that this database never ordered.
pub async fn take_over_halts(executor: impl PgExecutor<'_>, sessions: &[&NewSession]) -> sqlx::Result<()> {
    sqlx::query!(
        "UPDATE clusters SET halted = true, halt_ids = halt || halt_ids, halt_serial = halt_serial + 1
         FROM unnest($1::integer[], $2::text[]) AS t (cluster_id, halt)
         WHERE id = cluster_id AND halt IS NOT NULL AND halt <> ALL(halt_ids)",
        &column(sessions, |session| session.cluster_id),
        column(sessions, |session| session.halt_id.as_deref()) as _,
    )
    .execute(executor)
    .await?;
    Ok(())
}

#[derive(Clone, Copy)]
pub struct SessionId {
    pub cluster_id: i32,
    pub id: Uuid,
}

/// Leaves alone a cluster in which a newer session has replaced the one that is named.
pub async fn close(executor: impl PgExecutor<'_>, sessions: &[SessionId]) -> sqlx::Result<()> {
    sqlx::query!(
        "UPDATE clusters SET session_id = NULL, session_replica = NULL, last_contact = now()
         WHERE id IN (SELECT id FROM clusters WHERE id = ANY($1) AND session_id = ANY($2) ORDER BY id FOR NO KEY UPDATE)",
        &column(sessions, |session| session.cluster_id),
        &column(sessions, |session| session.id),
    )
    .execute(executor)
    .await?;
    Ok(())
}

/// Sets the last contact of each of a replica's clusters to now. A row that is locked is left for the next time.
pub async fn note_contact(executor: impl PgExecutor<'_>, replica: i32) -> sqlx::Result<()> {
    sqlx::query!(
        "UPDATE clusters SET last_contact = now()
         WHERE id IN (SELECT id FROM clusters WHERE session_replica = $1 FOR NO KEY UPDATE SKIP LOCKED)",
        replica
    )
    .execute(executor)
    .await?;
    Ok(())
}

/// What the database says of a cluster that has a session.
#[derive(Clone, Debug, PartialEq)]
pub struct ClusterOrders {
    pub cluster_id: i32,
    pub session_id: Uuid,
    pub generation: i64,
    pub needs_adoption: bool,
    /// The id of the newest request that waits to be sent.
    pub request: Option<i64>,
    pub halt_serial: i64,
    /// As in the agents' protocol, this is empty unless the cluster is halted.
    pub halt_id: String,
    pub halt_traceparent: String,
}

/// Reads the orders of the clusters that match a condition. A cluster gets its session's id and its replica together.
///
/// The requests are read once, into a map. Their table is nearly always empty, so a join is planned to read all of it for
/// each cluster, and then a question for the whole fleet takes quadratic time.
macro_rules! select_orders {
    ($condition:literal, $($arguments:tt)*) => {
        sqlx::query_as!(
            ClusterOrders,
            r#"SELECT id AS cluster_id, session_id AS "session_id!", generation, needs_adoption, halt_serial,
                      CASE WHEN halted THEN halt_ids[1] ELSE '' END AS "halt_id!", halt_traceparent,
                      ((SELECT jsonb_object_agg(cluster_id, id ORDER BY id) FROM requests WHERE question IS NOT NULL)
                          ->> id::text)::bigint AS "request?"
               FROM clusters WHERE "# + $condition,
            $($arguments)*
        )
    };
}

/// The orders of every cluster whose session this replica has.
pub async fn all_orders(executor: impl PgExecutor<'_>, replica: i32) -> sqlx::Result<Vec<ClusterOrders>> {
    select_orders!("session_replica = $1", replica).fetch_all(executor).await
}

/// The orders of those of these clusters whose session this replica has.
pub async fn orders(
    executor: impl PgExecutor<'_>,
    replica: i32,
    cluster_ids: &[i32],
) -> sqlx::Result<Vec<ClusterOrders>> {
    select_orders!("session_replica = $1 AND id = ANY($2)", replica, cluster_ids).fetch_all(executor).await
}
