use serde_json::json;
use shipshape_proto::v1::{
    Finding, ListFindingGroupsRequest, ListFindingsRequest, Query, SurveyResult, report_survey_request::Outcome,
};

use crate::{
    access::Caller,
    db,
    service::{
        Prices, Service,
        fixtures::{add_cluster, count, deployment, describe, execute, first_page, ingest, now, page, team, upload},
        testing::{admin, labels, service},
    },
};

/// The Deployment is in the namespace `shop`, and uses 100m.
async fn add_workload(service: &Service, cluster_id: i32, name: &str, cores: u64, team: &str) {
    describe(service, cluster_id, vec![deployment(name, cores, json!({"team": team, "app": name}))]).await;
    ingest(service, cluster_id, upload(name, &[now()], 100)).await;
}

/// `east` has `web` with one core and `batch` with four, and `west` has `web` with two. Returns the id of `east`.
async fn add_fleet(service: &Service) -> i32 {
    let east = add_cluster(service, "east").await;
    let west = add_cluster(service, "west").await;
    add_workload(service, east, "web", 1, "front").await;
    add_workload(service, east, "batch", 4, "data").await;
    add_workload(service, west, "web", 2, "front").await;
    east
}

async fn reserved_cores(service: &Service, query: Query, caller: &Caller) -> f64 {
    let page = service.page(Some(query), caller).await.unwrap();
    service.recommendations(&page, None).await.unwrap().totals.unwrap().reserved_cpu_cores
}

async fn used_cores(service: &Service) -> f64 {
    service.recommendations(&first_page(service).await, None).await.unwrap().totals.unwrap().used_cpu_cores
}

async fn assert_reserved_before_and_after_renewal(service: &Service, cores: f64) {
    assert_eq!(reserved_cores(service, Query::default(), &admin()).await, cores);
    service.renew_sums().await.unwrap();
    assert_eq!(count(service, "unmerged_changes").await, 0);
    assert_eq!(reserved_cores(service, Query::default(), &admin()).await, cores);
    assert_eq!(service.census().await.unwrap().reserved_millicores, cores * 1000.0);
}

#[tokio::test]
async fn the_totals_of_advice_follow_each_change_whether_or_not_the_sums_have_been_renewed() {
    let service = service().await;
    let east = add_fleet(&service).await;
    assert_reserved_before_and_after_renewal(&service, 7.0).await;
    assert_eq!(count(&service, "advice_sums_by_namespace").await, 3);

    describe(&service, east, vec![deployment("web", 3, json!({}))]).await;
    assert_reserved_before_and_after_renewal(&service, 9.0).await;

    execute(&service, "UPDATE series SET last_cpu = 500").await;
    assert_eq!(used_cores(&service).await, 1.5);
    service.renew_sums().await.unwrap();

    execute(&service, "DELETE FROM recommendations WHERE cpu_reserved = 4000").await;
    assert_reserved_before_and_after_renewal(&service, 5.0).await;

    db::clusters::remove(&service.pool, "west").await.unwrap();
    let totals = service.recommendations(&first_page(&service).await, None).await.unwrap().totals.unwrap();
    assert_eq!((totals.clusters, totals.containers, totals.used_cpu_cores), (1, 1, 0.5));
    assert_reserved_before_and_after_renewal(&service, 3.0).await;
    assert_eq!(count(&service, "advice_sums_by_cluster").await, 1);
}

#[tokio::test]
async fn many_changes_by_fractions_leave_no_trace_in_the_sums() {
    let service = service().await;
    add_fleet(&service).await;
    for millicores in [0.1, 1e11 / 3.0, 0.7, 1e-9, 0.0] {
        execute(&service, &format!("UPDATE recommendations SET cpu_saved = {millicores} * series_id")).await;
        service.renew_sums().await.unwrap();
    }
    assert_eq!(count(&service, "advice_by_namespace WHERE cpu_saved <> 0").await, 0);
}

#[tokio::test]
async fn a_change_that_commits_after_a_renewal_still_counts() {
    let service = service().await;
    add_fleet(&service).await;
    let mut tx = service.pool.begin().await.unwrap();
    sqlx::query("UPDATE recommendations SET cpu_reserved = 1000").execute(&mut *tx).await.unwrap();

    service.renew_sums().await.unwrap();
    tx.commit().await.unwrap();

    assert_reserved_before_and_after_renewal(&service, 3.0).await;
}

#[tokio::test]
async fn the_sums_obey_every_filter_and_the_callers_confinement() {
    let service = service().await;
    let east = add_fleet(&service).await;
    service.renew_sums().await.unwrap();
    let in_west = Caller { clusters: Some(vec!["west".into()]), ..admin() };
    let label = |selector: &str| Query { label: selector.into(), ..Query::default() };
    let search = |text: &str| Query { search: text.into(), ..Query::default() };
    let cases = [
        (Query::default(), in_west.clone(), 2.0),
        (Query::default(), team("shop"), 7.0),
        (Query::default(), team("bank"), 0.0),
        (Query { cluster: "east".into(), ..Query::default() }, admin(), 5.0),
        (label("team=front"), admin(), 3.0),
        (label("team!=front"), admin(), 4.0),
        (label("team"), admin(), 7.0),
        (label("!team"), admin(), 0.0),
        (label("app=batch"), admin(), 4.0),
        (search("shop/we"), admin(), 3.0),
        (search("WE"), admin(), 3.0),
        (search("hop"), admin(), 7.0),
        (search("ployment"), admin(), 0.0),
        (search("shop/we"), in_west, 2.0),
    ];
    for (query, caller, cores) in cases {
        assert_eq!(reserved_cores(&service, query.clone(), &caller).await, cores, "{query:?}");
    }
    for (group_by, expected) in [("label:team", ["data", "front"]), ("label:app", ["batch", "web"])] {
        let groups = service.savings(&first_page(&service).await, group_by, None).await.unwrap();
        assert_eq!(Vec::from_iter(groups.iter().map(|group| group.name.as_str())), expected);
    }

    add_workload(&service, east, "newcomer", 8, "data").await;
    assert_eq!(reserved_cores(&service, search("newcomer"), &admin()).await, 8.0);
}

#[tokio::test]
async fn usage_counts_for_its_team_while_it_is_recent_and_its_workload_has_replicas() {
    let service = service().await;
    add_fleet(&service).await;
    let age_web = format!("UPDATE series SET last_sample = {} WHERE workload LIKE '%/web'", now() - 3600);
    let steps = [
        ("SELECT", [0.1, 0.2]),
        (r#"UPDATE recommendations SET labels = '{"team": "data"}' WHERE cpu_reserved = 2000"#, [0.2, 0.1]),
        (age_web.as_str(), [0.1, 0.0]),
        ("UPDATE recommendations SET replicas = 0", [0.0, 0.0]),
    ];
    // Every name has a slash, so the search changes nothing but that the sums cannot answer.
    let searched = page(&service, Query { search: "/".into(), ..Query::default() }).await;
    let summed = first_page(&service).await;
    for (statement, of_data_and_front) in steps {
        execute(&service, statement).await;
        for page in [&searched, &summed, &summed] {
            let mut groups = service.savings(page, "label:team", None).await.unwrap();
            groups.sort_by(|a, b| a.name.cmp(&b.name));
            let used = Vec::from_iter(groups.into_iter().map(|group| group.totals.unwrap().used_cpu_cores));
            assert_eq!(used, of_data_and_front, "{statement}");
            if page.search.is_none() {
                service.renew_sums().await.unwrap();
            }
        }
    }
}

async fn report_jobs(service: &Service, cluster_id: i32, namespaces: &[&str]) {
    let job = |(number, namespace): (usize, &&str)| Finding {
        r#type: "Finished".into(),
        check: "finished-jobs".into(),
        kind: "Job".into(),
        namespace: namespace.to_string(),
        name: format!("job-{number}"),
        labels: labels(&format!("team={namespace}")),
        ..Finding::default()
    };
    let result = SurveyResult { findings: namespaces.iter().enumerate().map(job).collect(), ..SurveyResult::default() };
    service.note_survey(cluster_id, Outcome::Result(result)).await.unwrap();
}

/// Each team, with its numbers of findings and of clusters.
async fn findings_by_team(service: &Service, caller: &Caller) -> Vec<String> {
    let request = ListFindingGroupsRequest { group_by: "label:team".into(), ..Default::default() };
    let groups = service.finding_groups(request, caller, None).await.unwrap().items;
    let described = groups.into_iter().map(|group| {
        let totals = group.totals.unwrap();
        format!("{}: {} in {}", group.name, totals.findings, totals.clusters)
    });
    described.collect()
}

#[tokio::test]
async fn the_groups_of_findings_follow_each_survey() {
    let service = service().await;
    let east = add_cluster(&service, "east").await;
    let west = add_cluster(&service, "west").await;
    report_jobs(&service, east, &["shop", "shop", "bank"]).await;
    report_jobs(&service, west, &["shop"]).await;
    service.renew_sums().await.unwrap();
    assert_eq!(findings_by_team(&service, &admin()).await, ["shop: 3 in 2", "bank: 1 in 1"]);
    assert_eq!(findings_by_team(&service, &team("bank")).await, ["bank: 1 in 1"]);

    report_jobs(&service, east, &["shop"]).await;
    assert_eq!(findings_by_team(&service, &admin()).await, ["shop: 2 in 2"]);
}

#[tokio::test]
async fn the_present_saving_follows_the_rates_and_leaves_out_a_cluster_that_has_lapsed() {
    let service = service().await;
    add_cluster(&service, "east").await;
    add_cluster(&service, "west").await;
    let open = "WITH opened AS (
                    INSERT INTO saving_accounts
                    SELECT gen_random_uuid(), name, 'shop', 'Deployment/web', 'Resizes', '' FROM clusters RETURNING *
                )
                INSERT INTO saving_rates SELECT a.id, c.id, 0, 1000, 0, 0 FROM opened a JOIN clusters c ON name = cluster";
    let steps = [
        (open, 2.0),
        ("UPDATE saving_rates SET cpu = 3000", 6.0),
        ("UPDATE clusters SET last_contact = now() - interval '2 hours' WHERE name = 'west'", 3.0),
        ("DELETE FROM saving_rates", 0.0),
    ];
    let whole_fleet = first_page(&service).await;
    let other_team = page(&service, Query { namespace: "bank".into(), ..Query::default() }).await;
    for (statement, cores) in steps {
        execute(&service, statement).await;
        assert_eq!(service.achieved(&whole_fleet, None).await.unwrap().cpu_cores, cores);
        service.renew_sums().await.unwrap();
        assert_eq!(service.achieved(&whole_fleet, None).await.unwrap().cpu_cores, cores);
        assert_eq!(service.achieved(&other_team, None).await.unwrap().cpu_cores, 0.0);
    }
}

#[tokio::test]
async fn the_fleets_hourly_counts_are_merged_and_follow_those_of_the_clusters() {
    let service = service().await;
    let add = "INSERT INTO action_counts SELECT date_trunc('hour', now()), unnest(ARRAY['east', 'west']), 1, 2";
    let steps = [
        (add, vec![4]),
        ("UPDATE action_counts SET count = 5 WHERE cluster = 'east'", vec![7]),
        ("DELETE FROM action_counts", vec![]),
    ];
    for (statement, expected) in steps {
        execute(&service, statement).await;
        service.renew_sums().await.unwrap();
        let activity = service.overview(0, &admin()).await.unwrap().activity;
        assert_eq!(Vec::from_iter(activity.iter().map(|hour| hour.deletions)), expected);
        assert_eq!(count(&service, "action_sums_by_hour").await, expected.len() as i64);
    }
}

#[tokio::test]
async fn a_recommendation_that_ranks_behind_thousands_of_others_is_found() {
    let service = service().await;
    add_fleet(&service).await;
    let crowd = "WITH made AS (
                     INSERT INTO series (cluster_id, namespace, workload, container)
                     SELECT (SELECT min(id) FROM clusters), 'bank', 'Deployment/' || n, 'app'
                     FROM generate_series(1, 5100) AS n RETURNING *
                 )
                 INSERT INTO recommendations SELECT id, 99000, 0, 98000, 0, true, '', 1, NULL, 0, namespace, workload, cluster_id
                 FROM made";
    execute(&service, crowd).await;

    let page = service.page(Some(Query { page_size: 1, ..Query::default() }), &team("shop")).await.unwrap();

    assert_eq!(service.recommendations(&page, None).await.unwrap().items[0].workload, "Deployment/batch");
}

#[tokio::test]
async fn a_search_of_findings_keeps_its_order_among_thousands_that_tie_and_behind_them() {
    let service = service().await;
    add_cluster(&service, "east").await;
    service.index_listings(None).await.unwrap();
    // The first 5,100 rank alike, and are stored against the order of their names.
    let crowd = "INSERT INTO findings
                 SELECT id, 'shop', 'RoleBinding', 'Map-' || 19999 - n, '', 'Unreferenced', '', NULL, (n < 5100)::integer, 0,
                        false, 0, 0, NULL, '{}'
                 FROM clusters, generate_series(0, 5200) AS n";
    execute(&service, crowd).await;
    for (search, expected) in [("map", ["Map-14900", "Map-14901"]), ("map-148", ["Map-14800", "Map-14801"])] {
        let mut page_token = String::new();
        for name in expected {
            let query = Some(Query { search: search.into(), page_size: 1, page_token, ..Query::default() });
            let request = ListFindingsRequest { query, ..Default::default() };
            let listing = service.findings(request, &admin(), None).await.unwrap();
            assert_eq!(listing.items[0].name, name);
            page_token = listing.next_page_token;
        }
    }
}

async fn rank_indexes(service: &Service) -> Vec<String> {
    let names = "SELECT indexrelid::regclass::text FROM pg_index
                 WHERE indisvalid AND indexrelid::regclass::text LIKE '%by_rank%' ORDER BY 1";
    sqlx::query_scalar(names).fetch_all(&service.pool).await.unwrap()
}

#[tokio::test]
async fn each_listing_has_one_index_for_the_present_prices() {
    let service = service().await;
    service.index_listings(None).await.unwrap();
    let without_prices = rank_indexes(&service).await;
    assert_eq!(without_prices.len(), 2);

    let interrupt = "UPDATE pg_index SET indisvalid = false WHERE indexrelid::regclass::text LIKE '%by_rank%'";
    execute(&service, interrupt).await;
    service.index_listings(None).await.unwrap();
    assert_eq!(rank_indexes(&service).await, without_prices);

    let prices = Prices { core_hour: 0.03, gibibyte_hour: 0.02, storage_gibibyte_hour: None, currency: "EUR".into() };
    service.index_listings(Some(&prices)).await.unwrap();
    let with_prices = rank_indexes(&service).await;
    assert_eq!(with_prices.len(), 2);
    assert!(with_prices.iter().all(|name| !without_prices.contains(name)), "{with_prices:?}");
}
