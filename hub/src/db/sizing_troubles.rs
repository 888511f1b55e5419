//! The rollbacks and the starved pods that agents report. Times are Unix seconds.

use serde::Serialize;
use sqlx::{PgExecutor, types::Json};

use super::{overview::Scope, policies::StoredKey};

/// The gravest comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, sqlx::Type)]
#[sqlx(type_name = "text")]
pub enum SizingTroubleKind {
    Starved,
    Rollback,
}

/// An element of `sizing_reports.troubles`. This is a stored format, which the view `sizing_troubles` reads.
#[derive(Serialize)]
pub struct NewSizingTrouble {
    pub kind: SizingTroubleKind,
    pub namespace: String,
    /// `Kind/name`.
    pub workload: String,
    pub policy_kind: String,
    pub policy_namespace: String,
    pub policy_name: String,
    /// The policy was made in the cluster, and not by the hub.
    pub is_local: bool,
    pub message: String,
    pub since: i64,
    pub until: Option<i64>,
}

/// One workload's trouble in one cluster.
pub struct SizingTroubleRow {
    pub kind: SizingTroubleKind,
    pub cluster: String,
    pub namespace: String,
    pub workload: String,
    pub policy: StoredKey,
    pub message: String,
    pub since: i64,
    pub until: Option<i64>,
}

/// One workload's trouble under one policy, in every cluster that has it.
pub struct TroubledWorkload {
    pub kind: SizingTroubleKind,
    pub namespace: String,
    pub workload: String,
    pub policy: StoredKey,
    pub is_local: bool,
    pub clusters: i64,
    /// The first of those clusters by name.
    pub first_cluster: String,
    /// What that cluster says.
    pub message: String,
}

pub async fn set(executor: impl PgExecutor<'_>, cluster_id: i32, troubles: &[NewSizingTrouble]) -> sqlx::Result<()> {
    sqlx::query!(
        "INSERT INTO sizing_reports VALUES ($1, $2) ON CONFLICT (cluster_id) DO UPDATE SET troubles = $2",
        cluster_id,
        Json(troubles) as _,
    )
    .execute(executor)
    .await?;
    Ok(())
}

pub async fn clear(executor: impl PgExecutor<'_>, cluster_ids: &[i32]) -> sqlx::Result<()> {
    sqlx::query!("DELETE FROM sizing_reports WHERE cluster_id = ANY($1)", cluster_ids).execute(executor).await?;
    Ok(())
}

/// The troubles of one cluster, or of all. Starved pods come first.
pub async fn list(executor: impl PgExecutor<'_>, cluster: Option<&str>) -> sqlx::Result<Vec<SizingTroubleRow>> {
    let rows = sqlx::query!(
        r#"SELECT kind AS "kind!: SizingTroubleKind", t.cluster AS "cluster!", namespace AS "namespace!",
                  workload AS "workload!", policy_kind AS "policy_kind!", policy_namespace AS "policy_namespace!",
                  policy_name AS "policy_name!", message AS "message!", since AS "since!", t.until AS "until?"
           FROM sizing_troubles t WHERE $1::text IS NULL OR t.cluster = $1 ORDER BY 1 DESC, 2, 3, 4"#,
        cluster,
    )
    .fetch_all(executor)
    .await?;
    let troubles = rows.into_iter().map(|row| SizingTroubleRow {
        kind: row.kind,
        cluster: row.cluster,
        namespace: row.namespace,
        workload: row.workload,
        policy: StoredKey { kind: row.policy_kind, namespace: row.policy_namespace, name: row.policy_name },
        message: row.message,
        since: row.since,
        until: row.until,
    });
    Ok(troubles.collect())
}

/// Starved pods come first, and then the workloads that are troubled in the most clusters.
pub async fn by_workload(
    executor: impl PgExecutor<'_>,
    scope: Scope<'_>,
    limit: i64,
) -> sqlx::Result<Vec<TroubledWorkload>> {
    let rows = sqlx::query!(
        r#"SELECT kind AS "kind!: SizingTroubleKind", namespace AS "namespace!", workload AS "workload!",
                  policy_kind AS "policy_kind!", policy_namespace AS "policy_namespace!", policy_name AS "policy_name!",
                  is_local AS "is_local!", count(*) AS "clusters!",
                  min(ARRAY[t.cluster, message]) AS "first!: [String; 2]"
           FROM sizing_troubles t
           WHERE ($1::text[] IS NULL OR t.cluster = ANY($1)) AND ($3::text[] IS NULL OR namespace = ANY($3))
           GROUP BY 1, 2, 3, 4, 5, 6, 7 ORDER BY 1 DESC, 8 DESC, 2, 3 LIMIT $2"#,
        scope.clusters,
        limit,
        scope.namespaces,
    )
    .fetch_all(executor)
    .await?;
    let workloads = rows.into_iter().map(|row| {
        let [first_cluster, message] = row.first;
        TroubledWorkload {
            kind: row.kind,
            namespace: row.namespace,
            workload: row.workload,
            policy: StoredKey { kind: row.policy_kind, namespace: row.policy_namespace, name: row.policy_name },
            is_local: row.is_local,
            clusters: row.clusters,
            first_cluster,
            message,
        }
    });
    Ok(workloads.collect())
}
