use serde_json::json;
use shipshape_core::rightsizing::History;
use shipshape_proto::v1::{AdviceRequest, Described, StartupNeed, UsageRequest};

use super::{BATCHES_IN_A_PASS, Backlog, REFOLDS_IN_A_PASS};
use crate::{
    db::{self, inventory::WorkloadKey},
    service::{
        Service,
        fixtures::{
            DAY, HOUR, MEBIBYTE, USAGE_RETENTION, add_cluster, cluster_with_usage, count, deployment, describe,
            execute, ingest, note_inventory, now, oom_kill, upload,
        },
        series::Series,
        testing::service,
    },
};

/// Noon two days ago, so that the hours around it fall in one block.
fn noon() -> i64 {
    (now() / DAY - 2) * DAY + 12 * HOUR
}

async fn checkpoint(service: &Service, deployment: &str) -> Vec<u8> {
    let find = sqlx::query_scalar("SELECT state FROM series WHERE workload = 'Deployment/' || $1");
    find.bind(deployment).fetch_one(&service.pool).await.unwrap()
}

/// The history of the Deployment `web`.
async fn history(service: &Service, cluster_id: i32) -> History {
    let mut connection = service.pool.acquire().await.unwrap();
    let web = WorkloadKey { namespace: "shop".into(), name: "Deployment/web".into() };
    let rows = db::series::of_workloads(&mut *connection, cluster_id, &[web]).await.unwrap();
    Series::open_all(&mut connection, rows).await.unwrap()[0].history()
}

fn last_two_hours() -> Vec<i64> {
    (now() - 2 * HOUR..now()).step_by(300).collect()
}

fn startup(deployment: &str, unix_seconds: i64, cpu_millicores: u32) -> UsageRequest {
    let need = StartupNeed {
        namespace: "shop".into(),
        workload: format!("Deployment/{deployment}"),
        container: "app".into(),
        unix_seconds,
        cpu_millicores,
        is_lower_bound: false,
    };
    UsageRequest { startups: vec![need], ..Default::default() }
}

#[tokio::test]
async fn samples_go_into_a_block_for_each_day_unless_they_are_too_old_or_in_the_future() {
    let service = service().await;
    let cluster_id = add_cluster(&service, "east").await;
    let noon = noon();
    let times = [noon + DAY, noon, noon + HOUR, noon - 40 * DAY, now() + HOUR];

    assert_eq!(ingest(&service, cluster_id, upload("web", &times, 100)).await, 3);

    assert_eq!(count(&service, "usage_blocks").await, 2);
    assert_eq!(count(&service, "usage_batches").await, 0);
    assert_eq!(count(&service, &format!("series WHERE last_sample = {} AND last_cpu = 100", noon + DAY)).await, 1);
}

#[tokio::test]
async fn a_backfill_leaves_the_recommender_as_if_the_samples_had_come_in_order() {
    let service = service().await;
    let cluster_id = add_cluster(&service, "east").await;
    let earlier = noon();
    let later = earlier + HOUR;

    ingest(&service, cluster_id, upload("ordered", &[earlier], 900)).await;
    ingest(&service, cluster_id, upload("ordered", &[later], 100)).await;
    ingest(&service, cluster_id, upload("backfilled", &[later], 100)).await;
    ingest(&service, cluster_id, upload("backfilled", &[earlier], 900)).await;

    assert_eq!(checkpoint(&service, "backfilled").await, checkpoint(&service, "ordered").await);
    assert_eq!(count(&service, &format!("series WHERE last_sample = {later}")).await, 2);
}

#[tokio::test]
async fn an_unreadable_checkpoint_is_rebuilt_from_the_blocks() {
    let service = service().await;
    let cluster_id = add_cluster(&service, "east").await;
    let noon = noon();
    ingest(&service, cluster_id, upload("intact", &[noon, noon + HOUR], 100)).await;
    ingest(&service, cluster_id, upload("damaged", &[noon], 100)).await;
    execute(&service, r"UPDATE series SET state = '\xff' WHERE workload = 'Deployment/damaged'").await;

    ingest(&service, cluster_id, upload("damaged", &[noon + HOUR], 100)).await;

    assert_eq!(checkpoint(&service, "damaged").await, checkpoint(&service, "intact").await);
}

#[tokio::test]
async fn an_unreadable_block_is_not_overwritten_and_its_upload_waits() {
    let service = service().await;
    let cluster_id = add_cluster(&service, "east").await;
    let noon = noon();
    ingest(&service, cluster_id, upload("web", &[noon], 100)).await;
    execute(&service, r"UPDATE usage_blocks SET body = '\xff'").await;
    service.append_usage(cluster_id, &upload("web", &[noon + HOUR], 100)).await.unwrap();

    assert!(service.compact(cluster_id, now(), USAGE_RETENTION).await.is_err());

    assert_eq!(count(&service, r"usage_blocks WHERE body = '\xff'").await, 1);
    assert_eq!(count(&service, "usage_batches").await, 1);
}

#[tokio::test]
async fn a_pass_takes_a_bounded_number_of_uploads_and_none_while_another_replica_has_the_cluster() {
    let service = service().await;
    let cluster_id = add_cluster(&service, "east").await;
    for _ in 0..=BATCHES_IN_A_PASS {
        service.append_usage(cluster_id, &upload("web", &[now()], 100)).await.unwrap();
    }
    assert_eq!(service.clusters_with_waiting_usage(Backlog::FullPass).await.unwrap(), [cluster_id]);

    let mut other_replica = service.pool.begin().await.unwrap();
    db::series::lock_cluster(&mut *other_replica, cluster_id).await.unwrap();
    assert_eq!(service.compact(cluster_id, now(), USAGE_RETENTION).await.unwrap(), 0);
    other_replica.commit().await.unwrap();

    assert_eq!(service.compact(cluster_id, now(), USAGE_RETENTION).await.unwrap(), BATCHES_IN_A_PASS as u64);
    assert!(service.clusters_with_waiting_usage(Backlog::FullPass).await.unwrap().is_empty());
    assert_eq!(service.clusters_with_waiting_usage(Backlog::Any).await.unwrap(), [cluster_id]);
}

#[tokio::test]
async fn a_released_checkpoint_is_folded_again_without_its_zeros_and_with_its_kills() {
    let service = service().await;
    let cluster_id = add_cluster(&service, "east").await;
    ingest(&service, cluster_id, upload("web", &last_two_hours(), 0)).await;
    let kills = vec![oom_kill("web", now() - HOUR, Some(1000 * MEBIBYTE))];
    note_inventory(&service, cluster_id, AdviceRequest { kills, ..Default::default() }).await;
    // Only the version byte of such a checkpoint is read.
    execute(&service, r"UPDATE series SET state = '\x015555'").await;

    let history = history(&service, cluster_id).await;

    assert!(history.has_only_zero_cpu);
    assert_eq!(history.steady.cpu_millicores, None);
    assert_eq!(history.steady.kill_floor_bytes, Some(1200 * MEBIBYTE));
}

#[tokio::test]
async fn a_zero_history_is_listed_until_it_is_read_again_or_its_workload_goes() {
    let service = service().await;
    let cluster_id = add_cluster(&service, "east").await;
    let times = last_two_hours();
    describe(&service, cluster_id, vec![deployment("gone", 1, json!({}))]).await;
    for name in ["gone", "web"] {
        ingest(&service, cluster_id, upload(name, &times, 0)).await;
    }
    let listed = async || db::series::with_only_zero_cpu(&service.pool, cluster_id).await.unwrap();
    assert_eq!(listed().await.len(), 2);

    ingest(&service, cluster_id, upload("web", &times, 850)).await;
    let gone = Described { json: String::new(), ..deployment("gone", 1, json!({})) };
    describe(&service, cluster_id, vec![gone]).await;

    assert!(listed().await.is_empty());
    let advised = history(&service, cluster_id).await.steady.cpu_millicores.unwrap();
    assert!((850..1300).contains(&advised), "{advised}");
}

#[tokio::test]
async fn a_start_up_need_renews_the_advice_and_outlasts_a_refold() {
    let service = service().await;
    let cluster_id = cluster_with_usage(&service).await;
    execute(&service, "UPDATE workloads SET advised_by = NULL").await;

    ingest(&service, cluster_id, startup("web", now() - 40 * DAY, 2000)).await;
    ingest(&service, cluster_id, startup("web", now() + DAY, 9000)).await;
    ingest(&service, cluster_id, startup("never-sampled", now(), 100)).await;

    assert_eq!(count(&service, "workloads WHERE advised_by IS NOT NULL").await, 1);
    assert_eq!(count(&service, "series").await, 1);
    ingest(&service, cluster_id, upload("web", &[noon()], 100)).await;
    assert_eq!(history(&service, cluster_id).await.startup_millicores, Some(2000));
}

#[tokio::test]
async fn a_pass_refolds_a_bounded_number_of_series_and_a_later_pass_takes_the_rest() {
    let service = service().await;
    let cluster_id = add_cluster(&service, "east").await;
    let noon = noon();
    let of_all = |at: i64, millicores| {
        let series = (0..=REFOLDS_IN_A_PASS).flat_map(|name| upload(&name.to_string(), &[at], millicores).series);
        UsageRequest { series: series.collect(), ..Default::default() }
    };
    let distinct_checkpoints = "(SELECT DISTINCT state FROM series) AS checkpoints";
    ingest(&service, cluster_id, of_all(noon + HOUR, 100)).await;

    ingest(&service, cluster_id, of_all(noon, 900)).await;
    assert_eq!(count(&service, "series WHERE needs_refold").await, 1);
    assert_eq!(count(&service, distinct_checkpoints).await, 2);
    assert_eq!(service.clusters_with_waiting_usage(Backlog::Any).await.unwrap(), [cluster_id]);

    service.compact(cluster_id, now(), USAGE_RETENTION).await.unwrap();
    assert_eq!(count(&service, "series WHERE needs_refold").await, 0);
    assert_eq!(count(&service, distinct_checkpoints).await, 1);
}

#[tokio::test]
async fn a_pass_rebuilds_a_bounded_number_of_old_checkpoints_and_the_rest_lose_no_sample() {
    let service = service().await;
    let cluster_id = add_cluster(&service, "east").await;
    let noon = noon();
    let of_all = |at: i64, millicores| {
        let series = (0..=2 * REFOLDS_IN_A_PASS).flat_map(|name| upload(&name.to_string(), &[at], millicores).series);
        UsageRequest { series: series.collect(), ..Default::default() }
    };
    ingest(&service, cluster_id, of_all(noon, 100)).await;
    execute(&service, r"UPDATE series SET state = '\x015555'").await;

    ingest(&service, cluster_id, of_all(noon + HOUR, 900)).await;
    assert_eq!(count(&service, r"series WHERE state = '\x015555'").await, 1);

    service.compact(cluster_id, now(), USAGE_RETENTION).await.unwrap();
    assert_eq!(count(&service, "(SELECT DISTINCT state FROM series) AS checkpoints").await, 1);
}
