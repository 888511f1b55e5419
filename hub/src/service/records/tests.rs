use shipshape_proto::v1::{Ending, Intent, Lane, ObjectRef, Query, ResourceChange};

use crate::access::Caller;
use crate::db::{self, records::Selection};
use crate::service::{
    Between, Page, Service,
    fixtures::{
        DAY, HOUR, at, deletion, first_page, intent_record, now, outcome_record, page, policy_key, refusal, store_done,
        store_records, team,
    },
    testing::{admin, service},
};

async fn deleted_names(service: &Service, page: &Page) -> Vec<String> {
    service.deletions(page).await.unwrap().items.into_iter().map(|deletion| deletion.name).collect()
}

/// Stores the ConfigMap `shop/old`, deleted an hour ago in `east`, and the Secret `bank/key_1`, just deleted in `west`.
async fn store_two_deletions(service: &Service) {
    let config_map = Intent { at: at(now() - HOUR), ..deletion("old") };
    let mut secret = deletion("key_1");
    secret.object = secret.object.map(|object| ObjectRef { kind: "Secret".into(), namespace: "bank".into(), ..object });
    secret.policy = Some(policy_key("", "sweep"));
    secret.labels = [("team".into(), "risk".into())].into();
    secret.manifest = "{}".into();
    store_done(service, "east", &[config_map]).await;
    store_done(service, "west", &[secret]).await;
}

#[tokio::test]
async fn deletions_are_paged_newest_first() {
    let service = service().await;
    store_two_deletions(&service).await;
    let mut page = page(&service, Query { page_size: 1, ..Query::default() }).await;

    let first = service.deletions(&page).await.unwrap();
    assert_eq!(first.items[0].name, "key_1");
    assert_eq!(first.items[0].labels["team"], "risk");
    assert!(first.items[0].restorable);

    page.token = first.next_page_token;
    let second = service.deletions(&page).await.unwrap();
    assert_eq!(second.items[0].name, "old");
    assert!(!second.items[0].restorable);
    assert_eq!(second.next_page_token, "");
}

#[tokio::test]
async fn each_filter_selects_only_the_deletions_that_match() {
    let service = service().await;
    store_two_deletions(&service).await;
    let cases = [
        (Query { cluster: "east".into(), ..Query::default() }, "old"),
        (Query { namespace: "bank".into(), ..Query::default() }, "key_1"),
        (Query { name: "old".into(), ..Query::default() }, "old"),
        (Query { kind: "CM".into(), ..Query::default() }, "old"),
        (Query { policy: "tidy".into(), ..Query::default() }, "old"),
        (Query { policy: "shop/tidy".into(), ..Query::default() }, "old"),
        (Query { policy: "/sweep".into(), ..Query::default() }, "key_1"),
        (Query { search: " SHOP/O ".into(), ..Query::default() }, "old"),
        (Query { search: "_".into(), ..Query::default() }, "key_1"),
        (Query { label: "team=risk".into(), ..Query::default() }, "key_1"),
        (Query { label: "team=".into(), ..Query::default() }, "old"),
        (Query { since: at(now() - 600), ..Query::default() }, "key_1"),
        (Query { until: at(now() - 600), ..Query::default() }, "old"),
    ];

    for (query, expected) in cases {
        let page = page(&service, query.clone()).await;
        assert_eq!(deleted_names(&service, &page).await, [expected], "{query:?}");
    }
    let confined = service.page(None, &team("bank")).await.unwrap();
    assert_eq!(deleted_names(&service, &confined).await, ["key_1"]);
}

#[tokio::test]
async fn one_deletion_is_found_by_its_id() {
    let service = service().await;
    let wanted = deletion("wanted");
    let mut page = first_page(&service).await;
    page.id = Some(wanted.id.parse().unwrap());

    store_done(&service, "east", &[wanted, deletion("other")]).await;

    assert_eq!(deleted_names(&service, &page).await, ["wanted"]);
}

#[tokio::test]
async fn a_deletion_with_no_outcome_is_shown_after_two_minutes_unless_another_was_confirmed() {
    let service = service().await;
    let silent = Intent { at: at(now() - 300), ..deletion("silent") };
    let first_try = Intent { at: at(now() - 300), ..deletion("retried") };
    let second_try = deletion("retried");
    let mut records = Vec::from([&silent, &first_try, &second_try, &deletion("under-way")].map(intent_record));
    records.push(outcome_record(&second_try, Ending::Done));

    store_records(&service, "east", records).await;

    let items = service.deletions(&first_page(&service).await).await.unwrap().items;
    let shown: Vec<_> = items.iter().map(|deletion| (deletion.name.as_str(), deletion.unconfirmed)).collect();
    assert_eq!(shown, [("retried", false), ("silent", true)]);
}

#[tokio::test]
async fn a_watch_sees_only_what_was_stored_between_its_moments() {
    let service = service().await;
    store_done(&service, "east", &[deletion("before")]).await;
    let start = service.moment().await.unwrap();
    store_done(&service, "east", &[deletion("between")]).await;
    let end = service.moment().await.unwrap();
    store_done(&service, "east", &[deletion("after")]).await;

    let mut page = first_page(&service).await;
    page.between = Some(Between { start, end });

    assert_eq!(deleted_names(&service, &page).await, ["between"]);
}

#[tokio::test]
async fn deletions_are_counted_by_cluster_namespace_or_label() {
    let service = service().await;
    store_two_deletions(&service).await;
    store_done(&service, "east", &[Intent { dry_run: true, ..deletion("spared") }]).await;
    let page = first_page(&service).await;
    let cases = [("cluster", ["east", "west"]), ("namespace", ["shop", "bank"]), ("label:team", ["", "risk"])];

    for (group_by, [first, second]) in cases {
        let groups = service.count_deletions(&page, group_by).await.unwrap().items;
        let counts: Vec<_> =
            groups.iter().map(|group| (group.name.as_str(), group.deletions, group.dry_runs)).collect();
        assert_eq!(counts, [(first, 1, 1), (second, 1, 0)]);
    }
    let unknown = refusal(service.count_deletions(&page, "kind").await);
    assert_eq!(unknown.message, "group_by must be cluster or namespace, or label:KEY");
}

#[tokio::test]
async fn the_daily_counts_agree_with_the_records_in_every_period_and_for_every_caller() {
    let service = service().await;
    let start = (now() / DAY - 5) * DAY;
    let hour = |hour: i64| at(start + hour * HOUR);
    let made =
        [0, 1, 23, 24, 30, 48, 71, 72].map(|number| Intent { at: hour(number), ..deletion(&number.to_string()) });
    store_done(&service, "east", &made).await;
    store_two_deletions(&service).await;
    let unconfirmed = Intent { at: hour(36), ..deletion("unconfirmed") };
    store_records(&service, "west", vec![intent_record(&unconfirmed)]).await;
    service.renew_sums().await.unwrap();
    store_done(&service, "west", &[Intent { at: hour(25), ..deletion("late") }]).await;

    let in_west = Caller { clusters: Some(vec!["west".into()]), ..admin() };
    let periods = [(None, None), (hour(1), hour(71)), (hour(24), hour(48)), (hour(25), hour(31)), (hour(2), None)];
    for (since, until) in periods {
        for caller in [admin(), team("shop"), in_west.clone()] {
            let query = Query { since, until, ..Query::default() };
            let summed = service.page(Some(query.clone()), &caller).await.unwrap();
            // Every name has a slash, so the search changes nothing but that the counts cannot answer.
            let searched = service.page(Some(Query { search: "/".into(), ..query }), &caller).await.unwrap();
            for group_by in ["cluster", "namespace", "label:team"] {
                let expected = service.count_deletions(&searched, group_by).await.unwrap();
                assert!(!expected.items.is_empty());
                assert_eq!(service.count_deletions(&summed, group_by).await.unwrap(), expected, "{since:?} {group_by}");
            }
        }
    }
}

#[tokio::test]
async fn a_pod_change_is_listed_apart_from_deletions_with_what_it_changed() {
    let service = service().await;
    let change =
        ResourceChange { container: "app".into(), field: "requests.cpu".into(), before: "1".into(), after: "2".into() };
    let resize = Intent {
        lane: Lane::PodChanges.into(),
        changes: vec![change],
        workload: "StatefulSet/web".into(),
        purpose: "Revert".into(),
        ..deletion("web-0")
    };

    store_done(&service, "east", &[resize.clone(), deletion("old")]).await;

    let page = first_page(&service).await;
    let items = service.changes(&page).await.unwrap().items;
    assert_eq!(items.len(), 1);
    assert_eq!(items[0].changes, resize.changes);
    assert_eq!(items[0].changed_at, resize.at);
    assert_eq!(items[0].workload, "StatefulSet/web");
    assert_eq!(items[0].purpose, "Revert");
    assert_eq!(deleted_names(&service, &page).await, ["old"]);
}

#[tokio::test]
async fn a_search_that_looks_up_only_its_rare_parts_still_needs_the_whole_text() {
    let service = service().await;
    store_done(&service, "east", &["report-4271938", "backup-4271938", "report-77"].map(deletion)).await;
    let page = page(&service, Query { search: "report-4271938".into(), ..Query::default() }).await;
    let rare_parts = Some(vec!["-4271938".into()]);
    let selection = Selection { lane: super::Lane::Deletions, filter: page.filter(), rare_parts };

    let rows = db::records::list(&service.pool, selection, page.history_window().unwrap()).await.unwrap();

    assert_eq!(Vec::from_iter(rows.iter().map(|row| row.name.as_str())), ["report-4271938"]);
}
