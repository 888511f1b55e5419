use serde_json::json;
use shipshape_proto::v1::{Policy, PolicyStatus, Query, StatusReport, Upcoming};

use super::{ClusterReport, MOST_UPCOMING, storable_upcoming};
use crate::service::{
    Between, Moment, Page, Service,
    fixtures::{add_cluster, apply_policy, at, count, first_page, local_status, now, page, report, team},
    testing::service,
};

async fn changed_since(service: &Service, start: &Moment, mut page: Page) -> Vec<Policy> {
    page.between = Some(Between { start: start.clone(), end: service.moment().await.unwrap() });
    service.changed_statuses(&page).await.unwrap()
}

#[test]
fn an_upcoming_object_is_stored_as_the_json_of_its_message() {
    for due_at in [None, at(1_800_000_000)] {
        let message = Upcoming { object: "shop/old".into(), due_at };
        assert_eq!(json!(storable_upcoming(&message)), json!(message));
    }
}

#[tokio::test]
async fn a_report_removes_the_statuses_that_have_gone_and_a_reset_removes_all_that_it_lacks() {
    let service = service().await;
    let cluster_id = add_cluster(&service, "east").await;
    let [a, b, c] = ["a", "b", "c"].map(|name| local_status(name, "Active"));
    report(&service, cluster_id, vec![a.clone(), b.clone(), c]).await;

    service.note_statuses(cluster_id, &StatusReport { gone: vec![a], ..Default::default() }).await.unwrap();
    assert_eq!(count(&service, "statuses").await, 2);
    assert_eq!(count(&service, "clusters WHERE has_reported").await, 0);

    service.note_statuses(cluster_id, &StatusReport { reset: true, changed: vec![b], gone: vec![] }).await.unwrap();
    assert_eq!(count(&service, "statuses").await, 1);
    assert_eq!(count(&service, "statuses WHERE name = 'b'").await, 1);
    assert_eq!(count(&service, "clusters WHERE has_reported").await, 1);
}

#[tokio::test]
async fn the_last_status_of_a_policy_counts_and_its_upcoming_objects_are_capped() {
    let service = service().await;
    let cluster_id = add_cluster(&service, "east").await;
    let upcoming = vec![Upcoming { object: "shop/old".into(), due_at: at(now()) }; MOST_UPCOMING + 1];
    let last = PolicyStatus { upcoming: upcoming.clone(), ..local_status("tidy", "Held") };
    let start = service.moment().await.unwrap();

    report(&service, cluster_id, vec![local_status("tidy", "Active"), last]).await;

    let policies = changed_since(&service, &start, first_page(&service).await).await;
    assert_eq!(policies.len(), 1);
    assert_eq!(policies[0].origin, "local");
    assert_eq!(policies[0].clusters[0].phase, "Held");
    assert_eq!(policies[0].clusters[0].upcoming, upcoming[..MOST_UPCOMING]);
}

#[tokio::test]
async fn a_watch_sees_a_new_phase_but_not_new_counts() {
    let service = service().await;
    let cluster_id = add_cluster(&service, "east").await;
    let revision_id = apply_policy(&service, "shop", "tidy").await;
    let status = PolicyStatus { local: false, revision_id, ..local_status("tidy", "Active") };
    report(&service, cluster_id, vec![status.clone()]).await;
    let query = Query {
        cluster: "east".into(),
        kind: "GarbageCollectionPolicy".into(),
        namespace: "shop".into(),
        name: "tidy".into(),
        search: "tid".into(),
        ..Query::default()
    };
    let page = page(&service, query).await;
    let start = service.moment().await.unwrap();

    report(&service, cluster_id, vec![PolicyStatus { matched: 5, ..status.clone() }]).await;
    assert_eq!(changed_since(&service, &start, page.clone()).await, []);

    report(&service, cluster_id, vec![PolicyStatus { phase: "Paused".into(), ..status }]).await;
    let policies = changed_since(&service, &start, page).await;
    assert_eq!(policies[0].origin, "hub");
    assert_eq!(policies[0].revision, 1);
    assert_eq!(policies[0].clusters[0].name, "east");
}

#[tokio::test]
async fn a_team_does_not_see_the_status_of_a_cross_namespace_policy() {
    let service = service().await;
    let cluster_id = add_cluster(&service, "east").await;
    let wide = PolicyStatus { is_cross_namespace: true, ..local_status("wide", "Active") };
    let start = service.moment().await.unwrap();

    report(&service, cluster_id, vec![local_status("own", "Active"), wide]).await;

    let policies = changed_since(&service, &start, service.page(None, &team("shop")).await.unwrap()).await;
    assert_eq!(Vec::from_iter(policies.iter().map(|policy| &policy.name)), ["own"]);
}

#[tokio::test]
async fn reports_that_are_stored_together_count_in_order_and_each_only_for_its_cluster() {
    let service = service().await;
    let east = add_cluster(&service, "east").await;
    let west = add_cluster(&service, "west").await;
    let removed = west + 1;
    let [a, b, c] = ["a", "b", "c"].map(|name| local_status(name, "Active"));
    report(&service, east, vec![a.clone()]).await;
    report(&service, west, vec![a.clone()]).await;
    let of = |cluster_id, reset, changed: &PolicyStatus, gone: Option<&PolicyStatus>| ClusterReport {
        cluster_id,
        report: StatusReport { reset, changed: vec![changed.clone()], gone: Vec::from_iter(gone.cloned()) },
    };

    let reports = [
        of(west, false, &b, Some(&a)),
        of(east, false, &b, None),
        of(removed, true, &a, None),
        of(east, true, &c, None),
        of(west, false, &a, None),
    ];
    service.note_reports(&reports).await.unwrap();

    let stored = crate::db::statuses::of_clusters(&service.pool, &[east, west, removed]).await.unwrap();
    let mut stored = Vec::from_iter(stored.iter().map(|row| (row.key.cluster_id, row.key.policy.name.as_str())));
    stored.sort();
    assert_eq!(stored, [(east, "c"), (west, "a"), (west, "b")]);
    assert_eq!(count(&service, "clusters WHERE has_reported").await, 1);
}

#[tokio::test]
async fn a_reset_writes_the_statuses_that_differ_and_does_not_even_lock_the_others() {
    let service = service().await;
    let cluster_id = add_cluster(&service, "east").await;
    let upcoming = vec![Upcoming { object: "shop/old".into(), due_at: at(now()) }];
    let same = PolicyStatus { upcoming, ..local_status("same", "Active") };
    report(&service, cluster_id, vec![same.clone(), local_status("other", "Active")]).await;

    let changed = vec![same, PolicyStatus { due: 7, ..local_status("other", "Active") }, local_status("new", "Held")];
    service.note_statuses(cluster_id, &StatusReport { reset: true, changed, gone: vec![] }).await.unwrap();

    assert_eq!(count(&service, "statuses").await, 3);
    assert_eq!(count(&service, "statuses WHERE name = 'other' AND due = 7").await, 1);
    assert_eq!(count(&service, "statuses WHERE name = 'same' AND xmax = 0").await, 1);
}
