use std::time::Duration;

use serde_json::json;
use shipshape_core::permits::{Ask, Lane};

use super::{ClusterAsk, Granted, RETRY_WHEN_BARRED, RETRY_WHEN_SYNCING, no_permits};
use crate::{
    db,
    service::{Service, testing::*},
};

const ASK: Ask = Ask { count: 1, min_width: Duration::from_millis(10), lead: Duration::ZERO };

#[tokio::test]
async fn clusters_share_a_budget_and_wait_in_line_once_it_is_spent() {
    let service = service().await;
    let east = join_cluster(&service, "east", "").await;
    let west = join_cluster(&service, "west", "").await;
    apply(&service, &budget("slow", json!({"deletionsPerSecond": 0.001})), "*").await;
    accept(&service, east).await;
    accept(&service, west).await;

    let Granted { grant: first, budgets } = service.grant(east, Lane::Deletions, ASK).await.unwrap();
    assert_eq!(first.offsets.len(), 1);
    assert_eq!(budgets, ["slow"]);
    let second = service.grant(west, Lane::Deletions, ASK).await.unwrap().grant;
    assert!(second.offsets.is_empty());

    assert_eq!(waiting(&service, east).await, [west]);
}

/// The line for the budgets that a cluster has, from its front.
async fn waiting(service: &Service, cluster_id: i32) -> Vec<i32> {
    let mut tx = service.pool.begin().await.unwrap();
    let memberships = db::budgets::lock_lanes(&mut tx, &[cluster_id], Lane::Deletions).await.unwrap();
    let policy_ids = Vec::from_iter(memberships.iter().map(|member| member.policy_id));
    let mut places = db::budgets::places(&mut tx, &policy_ids, Lane::Deletions).await.unwrap();
    tx.commit().await.unwrap();
    places.sort_by_key(|place| place.since);
    places.iter().map(|place| place.cluster_id).collect()
}

#[tokio::test]
async fn requests_that_are_answered_together_spend_a_budget_once_and_keep_their_order_in_line() {
    let service = service().await;
    let mut cluster_ids = vec![];
    for (name, labels) in [("a", "env=prod"), ("b", "env=prod"), ("c", "env=prod"), ("free", ""), ("halted", "")] {
        cluster_ids.push(join_cluster(&service, name, labels).await);
    }
    apply(&service, &budget("slow", json!({"deletionsPerSecond": 0.001})), "env=prod").await;
    for cluster_id in &cluster_ids {
        accept(&service, *cluster_id).await;
    }
    let [a, b, c, free, halted] = cluster_ids.try_into().unwrap();
    let removed = halted + 1;
    service.halt(&selector("name=halted"), &admin()).await.unwrap();
    let permits = async |cluster_ids: Vec<i32>| {
        let asks = Vec::from_iter(cluster_ids.into_iter().map(|cluster_id| ClusterAsk { cluster_id, ask: ASK }));
        let answers = service.grant_each(Lane::Deletions, &asks).await.unwrap();
        Vec::from_iter(answers.iter().map(|answer| answer.grant.offsets.len()))
    };

    assert_eq!(permits(vec![halted, a, c, b, c, free, removed]).await, [0, 1, 0, 0, 0, 1, 0]);
    assert_eq!(waiting(&service, a).await, [c, b]);
    assert_eq!(permits(vec![a, b, c]).await, [0, 0, 0]);
    assert_eq!(waiting(&service, a).await, [c, b, a]);
}

#[tokio::test]
async fn a_budget_does_not_limit_a_lane_for_which_it_has_no_rate() {
    let service = service().await;
    let east = join_cluster(&service, "east", "").await;
    apply(&service, &budget("none", json!({"deletionsPerSecond": 0})), "*").await;
    accept(&service, east).await;

    assert_eq!(service.grant(east, Lane::Deletions, ASK).await.unwrap(), no_permits(RETRY_WHEN_BARRED));
    let Granted { grant, budgets } = service.grant(east, Lane::PodChanges, ASK).await.unwrap();
    assert_eq!(grant.offsets.len(), 1);
    assert!(budgets.is_empty());
}

#[tokio::test]
async fn a_cluster_that_is_syncing_or_halted_gets_no_permit() {
    let service = service().await;
    let east = join_cluster(&service, "east", "").await;
    assert_eq!(service.grant(east, Lane::Deletions, ASK).await.unwrap(), no_permits(RETRY_WHEN_SYNCING));
    accept(&service, east).await;
    service.halt(&selector("*"), &admin()).await.unwrap();
    assert_eq!(service.grant(east, Lane::Deletions, ASK).await.unwrap(), no_permits(RETRY_WHEN_BARRED));
}

#[tokio::test]
async fn an_offline_rate_stays_set_aside_until_the_agent_accepts_a_lower_one() {
    let service = service().await;
    let east = join_cluster(&service, "east", "").await;
    let west = join_cluster(&service, "west", "").await;
    apply(&service, &budget("shared", json!({"deletionsPerSecond": 100, "offlineDeletionsPerSecond": 10})), "*").await;
    apply(&service, &budget("shared", json!({"deletionsPerSecond": 5})), "*").await;
    accept(&service, east).await;
    assert_eq!(service.grant(east, Lane::Deletions, ASK).await.unwrap(), no_permits(RETRY_WHEN_BARRED));
    accept(&service, west).await;
    assert_eq!(service.grant(east, Lane::Deletions, ASK).await.unwrap().grant.offsets.len(), 1);
}

#[tokio::test]
async fn a_change_after_which_the_offline_rates_would_not_fit_is_refused() {
    let service = service().await;
    add_cluster(&service, "east", "env=prod").await;
    add_cluster(&service, "west", "").await;
    let tight = budget("tight", json!({"deletionsPerSecond": 10, "offlineDeletionsPerSecond": 6}));
    assert_refused(apply_as(&service, &tight, "*", &admin()).await, "FleetBudget tight would not hold");
    assert!(!service.has_policy(&key_of(&tight)).await.unwrap());

    apply(&service, &tight, "env=prod").await;
    let relabelled = service.label_cluster("west", &labels("env=prod"), &[], false, &admin()).await;
    assert_refused(relabelled, "FleetBudget tight would not hold");
}
