//! What one pass of the reconciler starts and reports.

use http::Method;
use serde_json::json;
use shipshape_core::rightsizing::{Advice, Brief, ContainerAdvice};
use shipshape_crds::{Kind, marks, status::Phase};
use shipshape_proto::{
    PodAction,
    v1::{Described, record::Record},
};

use super::{reconcile::Reconciler, *};
use crate::{
    cluster::testing::A_LONG_TIME,
    executor::{Absent, hpa_kind},
    policies::testing::{Running, Scene, fixed_size, node, pod, until},
};

struct Fixture {
    scene: Scene,
    running: Running,
    sizer: Arc<Sizer>,
    reconciler: Reconciler,
}

impl Fixture {
    /// A policy wants 200m for a pod that requests `cpu`.
    async fn new(cpu: &str) -> Self {
        let mut scene = Scene::new().await;
        scene.objects.lock().set_list(&Resource::pods(), &[pod(cpu)]);
        scene.objects.lock().set_list(&Resource::nodes(), &[node()]);
        let running = scene.run_policy(Kind::PodResourcePolicy, fixed_size("200m")).await;
        Self::of(scene, running).await
    }

    async fn of(scene: Scene, running: Running) -> Self {
        let watches = Arc::new(Watches::new(scene.api.clone()));
        let sizer = Sizer::new(running.sizing.clone(), watches, running.policies.clone(), running.executor.clone());
        *sizer.version.lock() = Some(ServerVersion { minor: 34, read_at: Instant::now() });
        let reconciler = Reconciler::new(sizer.clone());
        let nodes = sizer.watch_nodes();
        until(|| sizer.survey(&nodes).is_ok() && sizer.scope(&running.policy).is_ok()).await;
        Self { scene, running, sizer, reconciler }
    }

    /// Returns whether every pod has its size.
    async fn pass(&mut self) -> bool {
        self.reconciler.pass(std::slice::from_ref(&self.running.policy), &Absent::new()).await
    }

    /// The pod requests 200m under a RightsizingPolicy. A pass has been made, and then the hub has advised `cpu`.
    async fn advised(cpu: &str) -> Self {
        let mut scene = Scene::new().await;
        scene.objects.lock().set_list(&Resource::pods(), &[pod("200m")]);
        scene.objects.lock().set_list(&Resource::nodes(), &[node()]);
        scene.objects.lock().set_list(&Resource::namespaces(), &[json!({"metadata": {"name": "team"}})]);
        let spec = json!({"targetWorkloads": {"namespace": "team"}, "mode": "InPlace", "trialPeriod": "0s"});
        let running = scene.run_policy(Kind::RightsizingPolicy, spec).await;
        running.sizing.advice.write(vec![], true);
        let mut fixture = Self::of(scene, running).await;
        assert!(fixture.pass().await);
        assert_eq!(fixture.running.last_report().unwrap().matched, 1);

        let mut container = ContainerAdvice::default();
        container.name = "app".into();
        container.tracking.cpu = cpu.parse().ok();
        container.steady = container.tracking.clone();
        container.is_confident = true;
        container.may_lower = true;
        let mut advice = Advice::default();
        advice.containers = vec![container];
        advice.brief = Some(Brief { version: fixture.running.policy.version.clone(), ..Brief::default() });
        let update = Described { namespace: "team".into(), name: "Pod/web".into(), json: json!(advice).to_string() };
        fixture.running.sizing.advice.write(vec![update], false);
        fixture
    }

    async fn start_raises(&mut self) {
        self.reconciler.start_raises(std::slice::from_ref(&self.running.policy)).await;
    }

    async fn expect_resize(&self) {
        let write = tokio::time::timeout(A_LONG_TIME, self.scene.journal.next_write()).await.unwrap();
        let [Record::Intent(intent)] = &write.records[..] else { panic!("not an intent: {:?}", write.records) };
        assert_eq!(intent.pod_action(), Some(PodAction::Resize));
    }

    async fn expect_no_change(&self) {
        let journalled = tokio::time::timeout(Duration::from_secs(2), self.scene.journal.next_write()).await;
        assert!(journalled.is_err() && !self.scene.has_write());
    }
}

#[tokio::test]
async fn a_pod_that_has_its_size_is_left_alone() {
    let mut fixture = Fixture::new("0.2").await;
    assert!(fixture.pass().await);
    let report = fixture.running.last_report().unwrap();
    assert_eq!(report.phase, Phase::Reconciled);
    assert_eq!(report.matched, 1);
    fixture.expect_no_change().await;
}

#[tokio::test]
async fn a_pod_of_another_size_is_resized_once_that_is_in_the_journal() {
    let mut fixture = Fixture::new("100m").await;
    assert!(!fixture.pass().await);
    let report = fixture.running.last_report().unwrap();
    assert_eq!(report.phase, Phase::Pending, "{}", report.message);
    assert_eq!(report.pending, 1);

    let write = tokio::time::timeout(A_LONG_TIME, fixture.scene.journal.next_write()).await.unwrap();
    let [Record::Intent(intent)] = &write.records[..] else { panic!("not an intent: {:?}", write.records) };
    assert_eq!(intent.pod_action(), Some(PodAction::Resize));
    assert!(!fixture.scene.has_write());
    write.finish(Ok(()));

    let call = fixture.scene.next_write().await;
    assert_eq!(call.method, Method::PATCH);
    assert_eq!(call.path, "/api/v1/namespaces/team/pods/web/resize");
    assert_eq!(call.body["metadata"]["uid"], "uid-web");
    assert_eq!(call.body["spec"]["containers"][0]["resources"]["requests"]["cpu"], "200m");
}

#[tokio::test]
async fn a_pod_remembers_a_value_that_admission_has_raised_in_its_resize() {
    let mut fixture = Fixture::new("100m").await;
    fixture.pass().await;
    let write = tokio::time::timeout(A_LONG_TIME, fixture.scene.journal.next_write()).await.unwrap();
    write.finish(Ok(()));
    fixture.scene.next_write().await.answer(&pod("250m"));

    let annotating = fixture.scene.next_write().await;
    let raised = annotating.body["metadata"]["annotations"][marks::RAISED].as_str().unwrap();
    let raised: serde_json::Value = serde_json::from_str(raised).unwrap();
    assert_eq!(raised["floors"], json!({"app": {"requests": {"cpu": "250m"}}}));
}

#[tokio::test]
async fn under_a_halt_a_pod_is_pending_and_not_due() {
    let mut fixture = Fixture::new("100m").await;
    fixture.running.policies.hear_halt();
    assert!(!fixture.pass().await);
    let report = fixture.running.last_report().unwrap();
    assert_eq!(report.pending, 1);
    assert_eq!(report.due, 0);
    fixture.expect_no_change().await;
}

#[tokio::test]
async fn no_pod_is_changed_while_the_servers_version_is_unknown() {
    let mut fixture = Fixture::new("100m").await;
    *fixture.sizer.version.lock() = None;
    assert!(!fixture.pass().await);
    assert_eq!(fixture.running.last_report().unwrap().phase, Phase::Error);
    fixture.expect_no_change().await;
}

#[tokio::test]
async fn a_policy_that_was_paused_and_long_deleted_gives_an_opted_out_pod_its_cpu_back() {
    let mut scene = Scene::new().await;
    let paused = json!({"targetWorkloads": {"namespace": "team"}, "mode": "Recommend"});
    let running = scene.run_policy(Kind::RightsizingPolicy, paused).await;
    let original = json!({"version": 1, "containers": {"app": {"requests": {"cpu": "1"}}}});
    let before = json!({"restarts": 0, "ready": true, "oomKilled": false});
    let resized = json!({"policy": running.policy.mark(), "revision": 1, "uid": "", "before": before});
    let mut lowered = pod("200m");
    lowered["metadata"]["annotations"] = json!({
        marks::ORIGINAL: original.to_string(),
        marks::RESIZED: resized.to_string(),
        marks::RIGHTSIZING: "off",
    });
    let hpa = json!({
        "metadata": {"namespace": "team", "name": "web", "uid": "uid-hpa", "resourceVersion": "1"},
        "spec": {"scaleTargetRef": {"kind": "Pod", "name": "web"}},
    });
    scene.objects.lock().set_list(&Resource::pods(), &[lowered]);
    scene.objects.lock().set_list(&Resource::nodes(), &[node()]);
    scene.objects.lock().set_list(&hpa_kind(), &[hpa]);
    let mut fixture = Fixture::of(scene, running).await;
    let deleted = std::slice::from_ref(&fixture.running.policy);
    fixture.sizer.trials.departed.note(deleted, &[], jiff::Timestamp::UNIX_EPOCH);

    assert!(!fixture.reconciler.pass(&[], &Absent::new()).await);
    let write = tokio::time::timeout(A_LONG_TIME, fixture.scene.journal.next_write()).await.unwrap();
    write.finish(Ok(()));
    let call = fixture.scene.next_write().await;
    assert_eq!(call.path, "/api/v1/namespaces/team/pods/web/resize");
    assert_eq!(call.body["spec"]["containers"][0]["resources"]["requests"]["cpu"], "1");
}

#[tokio::test]
async fn new_advice_raises_a_pod_without_a_pass() {
    let mut fixture = Fixture::advised("1").await;
    fixture.start_raises().await;
    fixture.expect_resize().await;
}

#[tokio::test]
async fn new_advice_lowers_a_pod_only_in_a_pass() {
    let mut fixture = Fixture::advised("100m").await;
    fixture.start_raises().await;
    fixture.expect_no_change().await;
    fixture.pass().await;
    fixture.expect_resize().await;
}

#[tokio::test]
async fn a_plan_names_its_pods_only_if_all_are_to_be_listed() {
    let mut fixture = Fixture::new("100m").await;
    let policy = &fixture.running.policy;
    for (list_all, named) in [(false, 0), (true, 1)] {
        let planning = fixture.sizer.plan(&policy.key, std::slice::from_ref(policy), &[], 0, list_all);
        let allowed = json!({"status": {"allowed": true}});
        let plan = fixture.scene.answering(planning, |review| review.answer(&allowed)).await.unwrap();
        assert_eq!((plan.item.due_now, plan.item.objects.len()), (1, named));
    }
}
