use serde_json::{Value, json};
use shipshape_core::rightsizing::{Advice, Age};
use shipshape_crds::rightsizing::Mode;
use shipshape_proto::v1::{AdviceRequest, Described};

use crate::service::{
    fixtures::{
        DAY, HOUR, add_cluster, cluster_with_usage, count, deployment, describe, execute, ingest, note_inventory, now,
        recommendations, upload,
    },
    testing::service,
};

#[test]
fn a_mode_is_shown_as_a_policy_spells_it() {
    for mode in [Mode::Recommend, Mode::Initial, Mode::InPlace] {
        assert_eq!(json!(mode), mode.as_str());
    }
}

#[tokio::test]
async fn an_agent_gets_each_change_of_advice_once_and_learns_when_a_workload_has_gone() {
    let service = service().await;
    let cluster_id = cluster_with_usage(&service).await;

    let first = service.advice_after(cluster_id, 0).await.unwrap();
    assert_eq!(first.advice[0].name, "Deployment/web");
    assert!(!first.has_more);
    let nothing_new = service.advice_after(cluster_id, first.serial).await.unwrap();
    assert_eq!(nothing_new.advice, []);
    assert_eq!(nothing_new.serial, first.serial);

    let gone = Described { json: String::new(), ..deployment("web", 1, json!({})) };
    describe(&service, cluster_id, vec![gone.clone()]).await;
    assert_eq!(service.advice_after(cluster_id, first.serial).await.unwrap().advice, [gone]);
    assert_eq!(recommendations(&service).await, []);
}

#[tokio::test]
async fn a_workload_with_unreadable_facts_has_no_recommendation() {
    let service = service().await;
    let cluster_id = cluster_with_usage(&service).await;
    let unreadable = Described { json: r#"{"containers": 7}"#.into(), ..deployment("web", 1, json!({})) };

    describe(&service, cluster_id, vec![unreadable]).await;

    assert_eq!(recommendations(&service).await, []);
}

#[tokio::test]
async fn advice_ages_when_samples_stop() {
    let service = service().await;
    let cluster_id = cluster_with_usage(&service).await;
    execute(&service, &format!("UPDATE series SET last_sample = last_sample - {}", 2 * HOUR)).await;
    execute(&service, &format!("UPDATE workloads SET ages_at = ages_at - {}", 2 * HOUR)).await;

    service.age_advice().await.unwrap();

    let response = service.advice_after(cluster_id, 0).await.unwrap();
    let advice: Advice = serde_json::from_str(&response.advice[0].json).unwrap();
    assert_eq!(advice.containers[0].age, Age::OverAnHour);
}

#[tokio::test]
async fn advice_is_not_made_again_while_samples_come_unless_a_start_up_need_has_fallen() {
    let service = service().await;
    let cluster_id = cluster_with_usage(&service).await;
    // A container that was removed long ago has done all its ageing.
    let removed = format!("{cluster_id}, 'shop', 'Deployment/web', 'removed', {}", now() - 9 * DAY);
    let columns = "cluster_id, namespace, workload, container, last_sample";
    execute(&service, &format!("INSERT INTO series ({columns}) VALUES ({removed})")).await;
    let an_hour_on = format!("UPDATE workloads SET advice = 'kept', ages_at = {}", now() - 1);

    execute(&service, &an_hour_on).await;
    service.age_advice().await.unwrap();
    let postponed = "workloads WHERE advice = 'kept' AND ages_at = (SELECT max(last_sample) + 3601 FROM series)";
    assert_eq!(count(&service, postponed).await, 1);

    execute(&service, &format!("{an_hour_on}, startup_falls_at = {}", now() - 1)).await;
    service.age_advice().await.unwrap();
    assert_eq!(count(&service, "workloads WHERE advice <> 'kept' AND startup_falls_at IS NULL").await, 1);
}

#[tokio::test]
async fn a_node_renews_growing_advice_only_if_the_pod_runs_there_or_has_no_room() {
    let service = service().await;
    let cluster_id = add_cluster(&service, "east").await;
    let mut web = deployment("web", 1, json!({}));
    let mut facts: Value = serde_json::from_str(&web.json).unwrap();
    facts["placed"] = json!({"own": facts["load"]});
    web.json = facts.to_string();
    describe(&service, cluster_id, vec![web]).await;
    ingest(&service, cluster_id, upload("web", &[now()], 2000)).await;
    let is_renewed_by = async |node: &str, free_millicores: u32| {
        execute(&service, "UPDATE workloads SET advice = 'kept'").await;
        let json = json!({"allocatable": {"cpu": free_millicores, "memory": 1_u64 << 50}}).to_string();
        let nodes = vec![Described { name: node.into(), json, ..Default::default() }];
        note_inventory(&service, cluster_id, AdviceRequest { nodes, ..Default::default() }).await;
        count(&service, "workloads WHERE advice = 'kept'").await == 0
    };

    assert!(is_renewed_by("own", 8000).await);
    assert!(!is_renewed_by("other", 100).await);
    assert!(is_renewed_by("own", 100).await);
    assert!(is_renewed_by("other", 8000).await);
    assert_eq!(recommendations(&service).await[0].fit, "Elsewhere");
}

#[tokio::test]
async fn requests_are_recorded_only_when_they_change() {
    let service = service().await;
    let cluster_id = cluster_with_usage(&service).await;
    execute(&service, "UPDATE past_requests SET at = at - 60").await;

    describe(&service, cluster_id, vec![deployment("web", 1, json!({"team": "a"}))]).await;
    assert_eq!(count(&service, "past_requests").await, 1);

    describe(&service, cluster_id, vec![deployment("web", 2, json!({"team": "a"}))]).await;
    assert_eq!(count(&service, "past_requests").await, 2);
    assert_eq!(count(&service, "past_requests WHERE cpu = 2000").await, 1);
}

#[tokio::test]
async fn the_last_node_capacity_stands_in_for_a_missing_one_under_the_same_placement() {
    let service = service().await;
    let cluster_id = add_cluster(&service, "east").await;
    let advised_millicores = async |pool: &str, capacity: Value| {
        let facts = json!({"placement": {"nodeSelector": {"pool": pool}}, "nodeCapacity": capacity});
        let described = Described { json: facts.to_string(), ..deployment("web", 1, json!({})) };
        describe(&service, cluster_id, vec![described]).await;
        let response = service.advice_after(cluster_id, 0).await.unwrap();
        let advice: Advice = serde_json::from_str(&response.advice[0].json).unwrap();
        advice.node_capacity.map(|capacity| capacity.cpu)
    };

    assert_eq!(advised_millicores("batch", json!({"cpu": 8000, "memory": 1})).await, Some(8000));
    assert_eq!(advised_millicores("batch", json!({"cpu": 4000, "memory": 1})).await, Some(4000));
    assert_eq!(advised_millicores("batch", Value::Null).await, Some(4000));
    assert_eq!(advised_millicores("other", Value::Null).await, None);
    assert_eq!(advised_millicores("batch", Value::Null).await, Some(4000));
}

#[tokio::test]
async fn advice_under_a_draft_uses_the_stored_history_and_stores_nothing() {
    let service = service().await;
    let cluster_id = cluster_with_usage(&service).await;
    let stored = service.advice_after(cluster_id, 0).await.unwrap();
    let drafted = [deployment("web", 2, json!({})), deployment("unheard-of", 1, json!({}))];

    let advised = service.advise_on_drafted(cluster_id, &drafted).await.unwrap();

    let containers = |described: &Described| serde_json::from_str::<Advice>(&described.json).unwrap().containers.len();
    assert_eq!(advised.iter().map(containers).collect::<Vec<_>>(), [1, 0]);
    assert_eq!(service.advice_after(cluster_id, 0).await.unwrap(), stored);
}
