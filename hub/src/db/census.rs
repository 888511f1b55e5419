//! Figures about the whole fleet, and about the database itself.

use std::collections::BTreeMap;

use shipshape_crds::{Kind, budget::BudgetSpec};
use sqlx::{PgExecutor, types::Json};

use super::clusters::{ClusterState, query_with_cluster_state};

pub struct Census {
    /// How many clusters are in each state.
    pub clusters: Json<BTreeMap<ClusterState, i64>>,
    pub halted: i64,
    /// The halted clusters whose agents have not said that they have stopped.
    pub unconfirmed_halts: i64,
    /// How many policies are in each phase. A policy counts once for each connected cluster that has it.
    pub policies: Json<BTreeMap<String, i64>>,
    /// The rollouts that have stopped or failed.
    pub stuck_rollouts: i64,
    pub waiting_usage: i64,
    pub waiting_notices: i64,
    /// The webhooks whose last try has failed.
    pub failing_webhooks: i64,
    pub budgets: Json<BTreeMap<String, BudgetSpec>>,
    /// What the containers that have advice request.
    pub reserved_millicores: f64,
    pub reserved_bytes: f64,
    /// What the advice would save.
    pub saved_millicores: f64,
    pub saved_bytes: f64,
}

impl Census {
    pub fn clusters_in(&self, state: ClusterState) -> i64 {
        self.clusters.get(&state).copied().unwrap_or(0)
    }
}

pub async fn fleet(executor: impl PgExecutor<'_>) -> sqlx::Result<Census> {
    query_with_cluster_state!(
        Census,
        "SELECT (SELECT coalesce(json_object_agg(state, count), '{}') FROM (SELECT "
            + STATE
            + r#" AS state, count(*)
                 FROM clusters LEFT JOIN connected_clusters live USING (id) GROUP BY 1) states)
                    AS "clusters!: Json<BTreeMap<ClusterState, i64>>",
                (SELECT count(*) FROM clusters WHERE halted) AS "halted!",
                (SELECT count(*) FROM clusters WHERE halted AND halt_confirmed <> halt_serial) AS "unconfirmed_halts!",
                (SELECT coalesce(json_object_agg(phase, count), '{}') FROM (SELECT phase, count(*) FROM statuses
                 WHERE cluster_id IN (TABLE connected_clusters) GROUP BY 1) phases)
                    AS "policies!: Json<BTreeMap<String, i64>>",
                (SELECT count(*) FROM policies p JOIN revisions r ON r.id = p.revision_id
                 WHERE progress ->> 'state' IN ('Stopped', 'Failed')) AS "stuck_rollouts!",
                (SELECT count(*) FROM usage_batches) AS "waiting_usage!",
                (SELECT count(*) FROM notices) AS "waiting_notices!",
                (SELECT count(*) FROM webhooks WHERE error <> '') AS "failing_webhooks!",
                (SELECT coalesce(json_object_agg(name, document -> 'spec'), '{}')
                 FROM policies p JOIN revisions r ON r.id = p.revision_id WHERE kind = $1)
                    AS "budgets!: Json<BTreeMap<String, BudgetSpec>>",
                coalesce(sum(cpu_reserved), 0) AS "reserved_millicores!",
                coalesce(sum(memory_reserved), 0) AS "reserved_bytes!",
                coalesce(sum(cpu_saved), 0) AS "saved_millicores!",
                coalesce(sum(memory_saved), 0) AS "saved_bytes!"
         FROM advice_by_cluster"#,
        Kind::FleetBudget.as_str(),
    )
    .fetch_one(executor)
    .await
}

/// The PostgreSQL server, as one of the hub's connections sees it.
pub struct Database {
    pub version: String,
    /// Whether the connection uses TCP, and not a Unix socket.
    pub is_remote: bool,
    pub has_tls: bool,
    pub free_connections: i64,
    /// The time by the server's clock, in Unix microseconds.
    pub micros: i64,
}

pub async fn database(executor: impl PgExecutor<'_>) -> sqlx::Result<Database> {
    sqlx::query_as!(
        Database,
        r#"SELECT split_part(current_setting('server_version'), ' ', 1) AS "version!",
                  inet_client_addr() IS NOT NULL AS "is_remote!", ssl AS "has_tls!", micros(clock_timestamp()) AS "micros!",
                  current_setting('max_connections')::bigint - (SELECT sum(numbackends) FROM pg_stat_database)
                      AS "free_connections!"
           FROM pg_stat_ssl WHERE pid = pg_backend_pid()"#
    )
    .fetch_one(executor)
    .await
}
