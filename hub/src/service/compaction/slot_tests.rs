//! Uploads from an agent that holds its samples until their slot ends, and sends raises at once.

use std::collections::BTreeSet;

use serde_json::json;
use shipshape_core::{
    rightsizing::{Advice, ContainerAdvice},
    usage::{SLOT_SECONDS, Slot},
};
use shipshape_crds::pod_resources::ResourceName;
use shipshape_proto::v1::UsageRequest;

use super::{Backlog, SERIES_IN_A_PASS};
use crate::service::{
    Service,
    fixtures::{HOUR, USAGE_RETENTION, add_cluster, at, count, deployment, describe, ingest, now, upload},
    series::StoredHistory,
    testing::service,
};

fn present_slot() -> i64 {
    now() / SLOT_SECONDS * SLOT_SECONDS
}

/// The whole slot that ends at `end`.
fn ended(deployment: &str, end: i64, millicores: u32) -> UsageRequest {
    let mut request = upload(deployment, &[end - 1], millicores);
    request.series[0].seconds = vec![SLOT_SECONDS as u32];
    UsageRequest { ended_before: at(end), ..request }
}

fn raise(time: i64, millicores: u32) -> UsageRequest {
    UsageRequest { calls_for_raise: true, ..upload("web", &[time], millicores) }
}

/// A cluster whose Deployment `web` used 1000m in the slot that ends at `end`.
async fn cluster_until(service: &Service, end: i64) -> i32 {
    let cluster_id = add_cluster(service, "east").await;
    describe(service, cluster_id, vec![deployment("web", 1, json!({}))]).await;
    ingest(service, cluster_id, ended("web", end, 1000)).await;
    cluster_id
}

async fn advice(service: &Service, cluster_id: i32) -> ContainerAdvice {
    let response = service.advice_after(cluster_id, 0).await.unwrap();
    serde_json::from_str::<Advice>(&response.advice[0].json).unwrap().containers.remove(0)
}

async fn tracking_millicores(service: &Service, cluster_id: i32) -> u64 {
    advice(service, cluster_id).await.tracking.amount(ResourceName::Cpu).unwrap()
}

async fn select(service: &Service, query: &'static str) -> i64 {
    sqlx::query_scalar(query).fetch_one(&service.pool).await.unwrap()
}

async fn slots(service: &Service) -> Vec<Slot> {
    let series_id = select(service, "SELECT id FROM series").await;
    StoredHistory::load(&mut service.pool.acquire().await.unwrap(), series_id).await.unwrap().slots().collect()
}

#[tokio::test]
async fn a_block_is_written_once_an_hour_and_the_slots_since_then_are_history_too() {
    let service = service().await;
    let start = present_slot() - 2 * HOUR;
    let cluster_id = cluster_until(&service, start).await;

    let mut block_versions = BTreeSet::new();
    for slot in 1..=24 {
        ingest(&service, cluster_id, ended("web", start + slot * SLOT_SECONDS, 1000 + slot as u32)).await;
        block_versions.insert(select(&service, "SELECT max(xmin::text::bigint) FROM usage_blocks").await);
    }

    assert!((2..=3).contains(&block_versions.len()), "{block_versions:?}");
    let means: Vec<u32> = slots(&service).await.iter().map(|slot| slot.mean_millicores).collect();
    assert_eq!(means, Vec::from_iter(1000..=1024));
}

#[tokio::test]
async fn a_raise_overtakes_the_slot_before_it_and_both_count_once() {
    let service = service().await;
    let start = present_slot() - SLOT_SECONDS;
    let cluster_id = cluster_until(&service, start - SLOT_SECONDS).await;
    service.append_usage(cluster_id, &ended("web", start, 1000)).await.unwrap();
    let level = advice(&service, cluster_id).await.raise_levels.cpu_millicores.unwrap();

    let surge = raise(start + 29, level * 14 / 10 + 1);
    assert_eq!(service.compact_at_once(cluster_id, &surge, now(), USAGE_RETENTION).await.unwrap(), Some(1));

    assert!(tracking_millicores(&service, cluster_id).await > u64::from(level * 14 / 10));
    assert_eq!(count(&service, "usage_batches").await, 1);
    ingest(&service, cluster_id, ended("web", start + SLOT_SECONDS, 1100)).await;
    let means: Vec<u32> = slots(&service).await.iter().map(|slot| slot.mean_millicores).collect();
    assert_eq!(means, [1000, 1000, 1100]);
}

#[tokio::test]
async fn a_raise_waits_its_turn_behind_a_backfill() {
    let service = service().await;
    let cluster_id = add_cluster(&service, "east").await;
    service.append_usage(cluster_id, &upload("web", &[now() - HOUR], 100)).await.unwrap();

    assert_eq!(service.compact_at_once(cluster_id, &raise(now(), 900), now(), USAGE_RETENTION).await.unwrap(), None);

    assert_eq!(count(&service, "series").await, 0);
}

#[tokio::test]
async fn a_slot_that_came_in_parts_raises_the_advice_as_soon_as_it_has_ended() {
    let service = service().await;
    let start = present_slot() - SLOT_SECONDS;
    let cluster_id = cluster_until(&service, start).await;
    ingest(&service, cluster_id, upload("web", &[start + 29], 1200)).await;
    assert!(tracking_millicores(&service, cluster_id).await < 1200);

    ingest(&service, cluster_id, ended("web", start + SLOT_SECONDS, 1200)).await;

    assert!(tracking_millicores(&service, cluster_id).await > 1200);
}

#[tokio::test]
async fn a_first_sample_overtakes_slots_that_have_just_ended_and_not_older_ones() {
    for (end, expected_waiting) in [(present_slot(), 1), (present_slot() - HOUR, 0)] {
        let service = service().await;
        let cluster_id = add_cluster(&service, "east").await;
        service.append_usage(cluster_id, &ended("web", end, 100)).await.unwrap();
        service.append_usage(cluster_id, &upload("new", &[now()], 100)).await.unwrap();

        service.compact_backlog(cluster_id, Backlog::Any, now(), USAGE_RETENTION).await.unwrap();

        assert_eq!(count(&service, "series WHERE workload = 'Deployment/new'").await, 1);
        assert!(service.clusters_with_waiting_usage(Backlog::Any).await.unwrap().is_empty());
        assert_eq!(service.clusters_with_waiting_usage(Backlog::EndedSlots).await.unwrap().len(), expected_waiting);
    }
}

#[tokio::test]
async fn a_large_cluster_is_compacted_in_one_turn_of_several_transactions() {
    let service = service().await;
    let cluster_id = add_cluster(&service, "east").await;
    let series = (0..SERIES_IN_A_PASS).flat_map(|name| upload(&name.to_string(), &[now()], 100).series);
    service.append_usage(cluster_id, &UsageRequest { series: series.collect(), ..Default::default() }).await.unwrap();

    assert_eq!(ingest(&service, cluster_id, upload("last", &[now()], 100)).await, SERIES_IN_A_PASS as u64 + 1);

    assert_eq!(select(&service, "SELECT count(DISTINCT xmin::text) FROM series").await, 2);
}
