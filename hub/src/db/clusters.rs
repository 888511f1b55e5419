//! The register of clusters: their names, labels and states.

use std::time::Duration;

use serde::Deserialize;
use shipshape_core::placement::Cluster;
use shipshape_crds::selector::Labels;
use sqlx::{PgExecutor, types::Json};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, sqlx::Type)]
#[sqlx(type_name = "text")]
pub enum ClusterState {
    NotEnrolled,
    Disconnected,
    NeedsUpgrade,
    NeedsAdoption,
    Syncing,
    Ready,
}

impl ClusterState {
    pub const ALL: [Self; 6] =
        [Self::NotEnrolled, Self::Disconnected, Self::NeedsUpgrade, Self::NeedsAdoption, Self::Syncing, Self::Ready];

    /// Reads the name that the API gives a state.
    pub fn parse(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|state| state.as_str() == name)
    }

    pub const fn as_str(self) -> &'static str {
        match self {
            Self::NotEnrolled => "NotEnrolled",
            Self::Disconnected => "Disconnected",
            Self::NeedsUpgrade => "NeedsUpgrade",
            Self::NeedsAdoption => "NeedsAdoption",
            Self::Syncing => "Syncing",
            Self::Ready => "Ready",
        }
    }
}

/// Works as `query_as!` does, and replaces each `STATE` between two pieces of SQL with the expression for a
/// [`ClusterState`]. The query must read `clusters`, and join `connected_clusters` as `live`.
macro_rules! query_with_cluster_state {
    ($row:path, $first:literal $(+ STATE + $rest:literal)+, $($arguments:tt)*) => {
        sqlx::query_as!(
            $row,
            $first $(
                + "CASE WHEN uid IS NULL THEN 'NotEnrolled' WHEN live.id IS NULL THEN 'Disconnected'
                        WHEN needs_upgrade THEN 'NeedsUpgrade' WHEN needs_adoption THEN 'NeedsAdoption'
                        WHEN accepted_generation < generation THEN 'Syncing' ELSE 'Ready' END"
                + $rest
            )+,
            $($arguments)*
        )
    };
}
pub(super) use query_with_cluster_state;

/// Every cluster, in order of name.
pub async fn all(executor: impl PgExecutor<'_>) -> sqlx::Result<Vec<Cluster<i32>>> {
    all_or_one(executor, None).await
}

/// Every cluster, or only the one with this id.
pub async fn all_or_one(executor: impl PgExecutor<'_>, only_id: Option<i32>) -> sqlx::Result<Vec<Cluster<i32>>> {
    let rows = sqlx::query!(
        r#"SELECT id AS "id!", name AS "name!", coalesce(pending.labels, c.labels) AS "labels!: Json<Labels>"
           FROM clusters c LEFT JOIN pending_labels pending ON cluster_id = id WHERE coalesce(id = $1, true) ORDER BY name"#,
        only_id
    )
    .fetch_all(executor)
    .await?;
    Ok(rows.into_iter().map(|row| Cluster { id: row.id, name: row.name, labels: row.labels.0 }).collect())
}

/// Returns `None` if there is no such cluster.
pub async fn labels(executor: impl PgExecutor<'_>, name: &str) -> sqlx::Result<Option<Labels>> {
    let query = sqlx::query_scalar!(
        r#"SELECT coalesce(pending.labels, c.labels) AS "labels!: Json<Labels>"
           FROM clusters c LEFT JOIN pending_labels pending ON cluster_id = id WHERE name = $1"#,
        name
    );
    Ok(query.fetch_optional(executor).await?.map(|labels| labels.0))
}

/// The labels that a FleetCluster of this name last named.
pub async fn declared_labels(executor: impl PgExecutor<'_>, name: &str) -> sqlx::Result<Option<Labels>> {
    let query =
        sqlx::query_scalar!(r#"SELECT labels AS "labels: Json<Labels>" FROM declared_labels WHERE cluster = $1"#, name);
    Ok(query.fetch_optional(executor).await?.map(|labels| labels.0))
}

pub async fn declare_labels(executor: impl PgExecutor<'_>, name: &str, labels: &Labels) -> sqlx::Result<()> {
    sqlx::query!(
        "INSERT INTO declared_labels VALUES ($1, $2) ON CONFLICT (cluster) DO UPDATE SET labels = $2",
        name,
        Json(labels) as _,
    )
    .execute(executor)
    .await?;
    Ok(())
}

pub async fn forget_declared_labels(executor: impl PgExecutor<'_>, name: &str) -> sqlx::Result<()> {
    sqlx::query!("DELETE FROM declared_labels WHERE cluster = $1", name).execute(executor).await?;
    Ok(())
}

pub struct NewJoinToken<'a> {
    pub cluster_id: i32,
    pub hash: &'a [u8],
    pub lifetime: Duration,
    /// Whether a cluster that has already enrolled may have the token.
    pub may_rejoin: bool,
}

/// Replaces a cluster's one join token. Returns when it expires, in Unix microseconds, or `None` if the cluster has
/// enrolled and may not rejoin.
pub async fn replace_join_token(executor: impl PgExecutor<'_>, token: NewJoinToken<'_>) -> sqlx::Result<Option<i64>> {
    sqlx::query_scalar!(
        r#"INSERT INTO join_tokens (cluster_id, hash, expires_at)
           SELECT id, $2::bytea, now() + $3::interval FROM clusters WHERE id = $1 AND ($4 OR uid IS NULL OR stranger)
           ON CONFLICT (cluster_id) DO UPDATE SET hash = $2, expires_at = excluded.expires_at, used_by = NULL
           RETURNING micros(expires_at) AS "expires_at!""#,
        token.cluster_id,
        token.hash,
        token.lifetime as _,
        token.may_rejoin,
    )
    .fetch_optional(executor)
    .await
}

pub async fn find_id(executor: impl PgExecutor<'_>, name: &str) -> sqlx::Result<Option<i32>> {
    sqlx::query_scalar!("SELECT id FROM clusters WHERE name = $1", name).fetch_optional(executor).await
}

/// Deletes a cluster. Its key and its UID are remembered, so that its agent cannot bring it back.
pub async fn remove(executor: impl PgExecutor<'_>, name: &str) -> sqlx::Result<()> {
    sqlx::query!(
        "WITH removed AS (DELETE FROM clusters WHERE name = $1 RETURNING key_hash, uid),
         barred AS (INSERT INTO removed_uids SELECT uid FROM removed WHERE uid IS NOT NULL ON CONFLICT DO NOTHING)
         INSERT INTO revoked_keys SELECT key_hash FROM removed WHERE key_hash IS NOT NULL ON CONFLICT DO NOTHING",
        name
    )
    .execute(executor)
    .await?;
    Ok(())
}

/// Lets this database replace what a cluster has from another. Returns whether there was anything to adopt.
pub async fn adopt(executor: impl PgExecutor<'_>, name: &str) -> sqlx::Result<bool> {
    let result = sqlx::query!(
        "UPDATE clusters SET adopted = foreign_generation IS NOT NULL, stranger = false
         WHERE name = $1 AND (stranger OR foreign_generation IS NOT NULL)",
        name
    )
    .execute(executor)
    .await?;
    Ok(result.rows_affected() > 0)
}

/// A cluster in any state may be halted too, so a listing can ask for either.
#[derive(Clone, Copy)]
pub enum StateFilter {
    Halted,
    In(ClusterState),
}

impl StateFilter {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Halted => "Halted",
            Self::In(state) => state.as_str(),
        }
    }
}

/// Which clusters to list. A field that is `None` lets every cluster through.
pub struct Filter<'a> {
    pub among: Option<&'a [String]>,
    pub name: Option<&'a str>,
    /// Part of a name or of a label's `key=value`, in lower case.
    pub search: Option<&'a str>,
    pub state: Option<StateFilter>,
    pub after_name: Option<&'a str>,
    pub limit: i64,
}

pub struct ListedCluster {
    pub name: String,
    pub labels: Json<Labels>,
    pub agent_version: String,
    pub is_connected: bool,
    pub state: ClusterState,
    pub is_halted: bool,
    /// Whether the agent has confirmed the last halt or resume.
    pub is_halt_confirmed: bool,
    pub last_contact_micros: Option<i64>,
}

pub async fn list(executor: impl PgExecutor<'_>, filter: Filter<'_>) -> sqlx::Result<Vec<ListedCluster>> {
    query_with_cluster_state!(
        ListedCluster,
        r#"SELECT name AS "name!", labels AS "labels!: Json<Labels>", agent_version AS "agent_version!",
                  live.id IS NOT NULL AS "is_connected!", "#
            + STATE
            + r#" AS "state!: ClusterState",
                  halted AS "is_halted!", halt_confirmed = halt_serial AS "is_halt_confirmed!",
                  micros(CASE WHEN live.id IS NULL THEN last_contact ELSE now() END) AS "last_contact_micros?"
           FROM clusters LEFT JOIN connected_clusters live USING (id)
           WHERE ($1::text[] IS NULL OR name = ANY($1)) AND coalesce(name = $4, true) AND name > $2
             AND ($5::text IS NULL OR strpos(lower(name), $5) > 0
                  OR EXISTS (SELECT FROM jsonb_each_text(labels) WHERE strpos(lower(key || '=' || value), $5) > 0))
             AND ($6::text IS NULL OR ($6 = 'Halted' AND halted) OR $6 = "#
            + STATE
            + ")
           ORDER BY name LIMIT $3",
        filter.among,
        filter.after_name.unwrap_or_default(),
        filter.limit,
        filter.name,
        filter.search,
        filter.state.map(StateFilter::as_str),
    )
    .fetch_all(executor)
    .await
}
