//! Several pods of one workload, delivered in every way that collectors do.

use shipshape_core::usage::{SLOT_SECONDS, Sample, Slot};
use shipshape_proto::v1::UsageRequest;

use crate::service::{
    Service,
    fixtures::{DAY, HOUR, MEBIBYTE, add_cluster, at, count, execute, ingest, now, upload_of_pod},
    retention::Retention,
    series::StoredHistory,
    testing::service,
};

fn yesterday_noon() -> i64 {
    (now() / DAY - 1) * DAY + 12 * HOUR
}

/// The times of live samples, for this many seconds from the start of a slot.
fn ticks(start: i64, seconds: i64) -> Vec<i64> {
    (start + 29..start + seconds).step_by(30).collect()
}

/// What a reader of Prometheus sends of an hour in which each of `pods` used 100m.
fn backfill(start: i64, pods: &[&str]) -> UsageRequest {
    let times: Vec<i64> = (start + SLOT_SECONDS - 1..start + HOUR).step_by(SLOT_SECONDS as usize).collect();
    let mut series: Vec<_> = pods.iter().flat_map(|pod| upload_of_pod("web", pod, &times, 100).series).collect();
    for series in &mut series {
        series.seconds.fill(SLOT_SECONDS as u32);
    }
    UsageRequest { series, reader_version: 1, ..Default::default() }
}

async fn select(service: &Service, query: &'static str) -> i64 {
    sqlx::query_scalar(query).fetch_one(&service.pool).await.unwrap()
}

/// The slots of the only series.
async fn slots(service: &Service) -> Vec<Slot> {
    let series_id = select(service, "SELECT id FROM series").await;
    let history = StoredHistory::load(&mut service.pool.acquire().await.unwrap(), series_id).await.unwrap();
    history.slots().collect()
}

async fn totals(service: &Service) -> Vec<Option<u64>> {
    slots(service).await.iter().map(Slot::total_millicores).collect()
}

#[tokio::test]
async fn nodes_that_deliver_hours_apart_and_twice_add_up_to_the_true_total() {
    let service = service().await;
    let cluster_id = add_cluster(&service, "east").await;
    let times = ticks(yesterday_noon(), 3 * HOUR);

    for (pod, millicores) in [("a", 100), ("b", 200), ("a", 100), ("c", 400), ("b", 200)] {
        ingest(&service, cluster_id, upload_of_pod("web", pod, &times, millicores)).await;
    }

    assert_eq!(totals(&service).await, [Some(700); 36]);
    assert_eq!(select(&service, "SELECT last_cpu FROM series").await, 700);
    assert_eq!(select(&service, "SELECT last_memory FROM series").await as u64, 300 * MEBIBYTE);
}

#[tokio::test]
async fn a_backfill_over_kubelets_counts_no_pod_twice_and_loses_none() {
    let service = service().await;
    let cluster_id = add_cluster(&service, "east").await;
    let noon = yesterday_noon();
    for pod in ["a", "b"] {
        ingest(&service, cluster_id, upload_of_pod("web", pod, &ticks(noon, HOUR), 100)).await;
    }

    ingest(&service, cluster_id, backfill(noon, &["b", "c"])).await;

    assert_eq!(totals(&service).await, [Some(300); 12]);
}

#[tokio::test]
async fn whole_slots_of_all_pods_need_no_detail_and_a_repeat_of_some_changes_nothing() {
    let noon = yesterday_noon();
    let from_prometheus = backfill(noon, &["a", "b", "c"]);
    let from_kubelets = UsageRequest { reader_version: 0, ended_before: at(noon + HOUR), ..from_prometheus.clone() };
    for upload in [from_prometheus, from_kubelets] {
        let service = service().await;
        let cluster_id = add_cluster(&service, "east").await;

        ingest(&service, cluster_id, upload.clone()).await;
        assert_eq!(count(&service, "usage_details").await, 0);

        ingest(&service, cluster_id, upload).await;
        ingest(&service, cluster_id, backfill(noon, &["a", "b"])).await;
        assert_eq!(totals(&service).await, [Some(300); 12]);
    }
}

#[tokio::test]
async fn two_leaders_that_deliver_their_parts_of_a_slot_hours_apart_give_the_whole_slot() {
    let service = service().await;
    let cluster_id = add_cluster(&service, "east").await;
    let noon = yesterday_noon();
    let times = ticks(noon, 3 * HOUR);
    let (of_old_leader, of_new_leader) = times.split_at(4);

    for (times, ended_before) in [(of_new_leader, at(noon + 3 * HOUR)), (of_old_leader, None)] {
        let series = ["a", "b"].into_iter().flat_map(|pod| upload_of_pod("web", pod, times, 100).series).collect();
        ingest(&service, cluster_id, UsageRequest { series, ended_before, ..Default::default() }).await;
    }

    assert_eq!(slots(&service).await[0].pod_minutes(), 10);
}

#[tokio::test]
async fn a_single_pod_needs_no_detail_and_a_sample_for_an_open_slot_leaves_its_block_alone() {
    let service = service().await;
    let cluster_id = add_cluster(&service, "east").await;
    let noon = yesterday_noon();
    let block_version = "SELECT xmin::text::bigint FROM usage_blocks";
    ingest(&service, cluster_id, upload_of_pod("web", "a", &ticks(noon, HOUR + 30), 100)).await;
    let written = select(&service, block_version).await;

    ingest(&service, cluster_id, upload_of_pod("web", "a", &[noon + HOUR + 59], 900)).await;

    assert_eq!(select(&service, block_version).await, written);
    assert_eq!(count(&service, "usage_details").await, 0);
    let newest = slots(&service).await.pop().unwrap();
    assert_eq!((newest.mean_millicores, newest.peak_millicores), (500, 900));
}

#[tokio::test]
async fn detail_expires_by_when_it_came_and_a_repeat_after_that_changes_nothing() {
    let service = service().await;
    let cluster_id = add_cluster(&service, "east").await;
    let times = ticks(yesterday_noon() - 5 * DAY, HOUR);
    for pod in ["a", "b"] {
        ingest(&service, cluster_id, upload_of_pod("web", pod, &times, 100)).await;
    }
    service.expire(Retention::default()).await.unwrap();
    assert_eq!(count(&service, "usage_details").await, 1);

    execute(&service, "UPDATE usage_details SET written_at = written_at - interval '49 hours'").await;
    service.expire(Retention::default()).await.unwrap();
    assert_eq!(count(&service, "usage_details").await, 0);

    ingest(&service, cluster_id, upload_of_pod("web", "a", &times, 100)).await;
    assert_eq!(totals(&service).await, [Some(200); 12]);
}

#[tokio::test]
async fn a_released_block_stays_in_use_until_prometheus_gives_each_pod_of_its_slots() {
    let service = service().await;
    let cluster_id = add_cluster(&service, "east").await;
    let midnight = (now() / DAY - 5) * DAY;
    ingest(&service, cluster_id, upload_of_pod("web", "a", &[midnight], 900)).await;
    // Version 1, with peaks of 900m and 2 MiB at midnight.
    execute(&service, r"UPDATE usage_blocks SET body = '\x010100880e8020'").await;
    execute(&service, r"UPDATE series SET state = '\x015555', open_slots = NULL").await;
    let peaks = Sample { at: midnight, cpu_millicores: 900, memory_bytes: 2 * MEBIBYTE };

    ingest(&service, cluster_id, upload_of_pod("web", "a", &[midnight + 2 * HOUR], 100)).await;
    assert_eq!(slots(&service).await[0], Slot::of_peaks(peaks));

    ingest(&service, cluster_id, backfill(midnight, &["a", "b"])).await;
    assert_eq!(totals(&service).await[..12], [Some(200); 12]);
    assert_eq!(count(&service, "usage_details").await, 0);
}

#[tokio::test]
async fn an_upload_that_names_no_pod_gives_peaks_and_no_total() {
    let service = service().await;
    let cluster_id = add_cluster(&service, "east").await;
    let mut upload = upload_of_pod("web", "a", &[now()], 100);
    upload.series[0].pods.clear();

    ingest(&service, cluster_id, upload).await;

    assert!(slots(&service).await[0].has_only_peaks());
    assert_eq!(count(&service, "series WHERE last_cpu IS NULL AND last_memory IS NULL").await, 1);
}
