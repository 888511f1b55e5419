use serde_json::json;
use shipshape_proto::v1::{AdviceRequest, Described, Intent};

use super::Retention;
use crate::service::{
    fixtures::{
        DAY, add_cluster, at, cluster_with_usage, count, deletion, deployment, describe, execute, first_page, ingest,
        note_inventory, now, oom_kill, store_done, upload,
    },
    testing::service,
};

#[tokio::test]
async fn a_deletion_loses_its_manifest_first_and_its_record_later() {
    let service = service().await;
    let days_ago =
        |days: i64| Intent { at: at(now() - days * DAY), manifest: "{}".into(), ..deletion(&days.to_string()) };
    store_done(&service, "east", &[days_ago(1), days_ago(40), days_ago(100)]).await;

    service.expire(Retention::default()).await.unwrap();

    assert_eq!(count(&service, "actions").await, 2);
    assert_eq!(count(&service, "actions WHERE manifest IS NOT NULL").await, 1);
    assert_eq!(count(&service, "action_counts").await, 2);
    for group_by in ["cluster", "namespace"] {
        let groups = service.count_deletions(&first_page(&service).await, group_by).await.unwrap().items;
        assert_eq!(groups[0].deletions, 2);
    }
}

#[tokio::test]
async fn old_gaps_and_expired_sign_ins_are_forgotten() {
    let service = service().await;
    let add_gaps =
        "INSERT INTO journals (cluster, id, skipped, skipped_at, unreadable, unreadable_at, written, left_at)
                    SELECT 'east', gen_random_uuid(), 1, at, 1, at, 1, at
                    FROM unnest(ARRAY[now(), now() - interval '100 days']) AS at";
    execute(&service, add_gaps).await;
    execute(&service, "INSERT INTO sign_ins VALUES ('a', 'a', false, now() - interval '1 second')").await;
    assert_eq!(service.gaps(None).await.unwrap().len(), 6);

    service.expire(Retention::default()).await.unwrap();

    assert_eq!(service.gaps(None).await.unwrap().len(), 3);
    assert_eq!(count(&service, "sign_ins").await, 0);
}

#[tokio::test]
async fn old_usage_goes_but_the_requests_at_the_start_of_the_history_stay() {
    let service = service().await;
    let cluster_id = cluster_with_usage(&service).await;
    let last_week = now() - 7 * DAY;
    ingest(&service, cluster_id, upload("web", &[last_week], 100)).await;
    ingest(&service, cluster_id, upload("idle", &[last_week], 100)).await;
    let kills = vec![oom_kill("web", last_week, None)];
    note_inventory(&service, cluster_id, AdviceRequest { kills, ..Default::default() }).await;
    let add_old_requests = format!(
        "INSERT INTO past_requests SELECT series_id, {last_week} - age, age, 0
         FROM past_requests, generate_series(1, 2) AS age"
    );
    execute(&service, &add_old_requests).await;

    service.expire(Retention { usage: 2 * super::DAY, ..Retention::default() }).await.unwrap();

    assert_eq!(count(&service, "series").await, 1);
    assert_eq!(count(&service, "usage_blocks").await, 1);
    assert_eq!(count(&service, "oom_kills").await, 0);
    assert_eq!(count(&service, "past_requests").await, 2);
    assert_eq!(count(&service, "past_requests WHERE cpu = 1").await, 1);
}

#[tokio::test]
async fn a_gone_workload_is_removed_unless_it_has_the_clusters_newest_serial() {
    let service = service().await;
    let cluster_id = add_cluster(&service, "east").await;
    for name in ["first", "last"] {
        let workload = deployment(name, 1, json!({}));
        describe(&service, cluster_id, vec![workload.clone()]).await;
        describe(&service, cluster_id, vec![Described { json: String::new(), ..workload }]).await;
    }
    execute(&service, "UPDATE workloads SET gone_at = now() - interval '2 days'").await;

    service.expire(Retention::default()).await.unwrap();

    assert_eq!(count(&service, "workloads").await, 1);
    assert_eq!(count(&service, "workloads WHERE name = 'Deployment/last'").await, 1);
}
