use serde_json::json;
use shipshape_core::{
    object::{Object, Resource},
    pods::Nodes,
};
use shipshape_crds::Document;
use tokio::sync::watch;

use super::*;
use crate::{
    cluster::{Cache, Watches, testing::ScriptedServer},
    pods::census::Census,
};

const RETRY_SECONDS: u64 = 120;

/// Attempts on pods in the namespace `team`, all of which request 100m of CPU.
struct Scene {
    attempts: Attempts,
    policy: Arc<Policy>,
    /// The test fills this itself, since the server never answers the watch.
    pods: Cache<Pod>,
    _server: ScriptedServer,
}

/// Whether a step has started, and what holds its pod up.
struct Tried {
    has_started: bool,
    delay: Option<Delay>,
}

fn policy() -> Arc<Policy> {
    let manifest = json!({
        "apiVersion": "resources.example.com/v1",
        "kind": "PodResourcePolicy",
        "metadata": {"namespace": "team", "name": "sizes"},
        "spec": {
            "targetPods": {"names": ["web"]},
            "resources": {"requests": {"cpu": "200m"}},
            "retrySeconds": RETRY_SECONDS,
        },
    });
    let document = Document::parse(&manifest).unwrap();
    Policy::with_draft(document.key, document.spec, &[]).remove(0)
}

fn key(name: &str) -> ObjectKey {
    ObjectKey { namespace: "team".into(), name: name.into() }
}

fn pod_requesting(cpu: &str) -> Pod {
    Pod::of(&Object(json!({
        "metadata": {"creationTimestamp": "2020-01-01T00:00:00Z"},
        "spec": {"containers": [{"name": "app", "resources": {"requests": {"cpu": cpu}}}]},
    })))
}

fn step(method: Method, cpu: &str) -> Step {
    let containers = pod_requesting(cpu).containers.into_iter();
    let wanted = Wanted::exactly(containers.map(|container| (container.name, container.resources.unwrap())).collect());
    let changes = wanted.changes(Default::default(), &pod_requesting("100m")).unwrap();
    Step { method, changes, reason: String::new(), wanted, purpose: Purpose::Size }
}

fn raise(method: Method) -> Step {
    step(method, "200m")
}

fn ending_in(acted: Acted) -> Action {
    std::future::ready(acted).boxed()
}

fn endless() -> Action {
    std::future::pending().boxed()
}

fn failed() -> Acted {
    Err(NotDone::Failed("refused".into()))
}

fn survey(pods: &Cache<Pod>) -> Survey<'_> {
    let census = Arc::<Census>::default();
    pods.set_index(census.clone());
    Survey {
        now: "2021-01-01T00:00:00Z".parse().unwrap(),
        pods: pods.read(),
        nodes: Nodes::default(),
        minor_version: 34,
        has_webhook: true,
        closure: None,
        draft_advice: None,
        replicas: census.replicas(),
    }
}

impl Scene {
    fn new() -> Self {
        let (server, api) = ScriptedServer::start();
        let pods = Cache::new(&Watches::new(api), &Resource::pods(), Pod::of, watch::Sender::new(()));
        let scene = Self { attempts: Attempts::default(), policy: policy(), pods, _server: server };
        scene.add_pod("web-1", "Deployment/web");
        scene.add_pod("web-2", "Deployment/web");
        scene.add_pod("db-1", "StatefulSet/db");
        scene
    }

    fn add_pod(&self, name: &str, workload: &str) {
        let mut pod = Pod { uid: name.into(), workload: workload.into(), ..pod_requesting("100m") };
        pod.vitals.ready = true;
        self.pods.read().objects.insert(key(name), pod);
    }

    fn edit_pod(&self, name: &str, edit: impl FnOnce(&mut Pod)) {
        let mut pods = self.pods.read();
        let mut pod = pods.objects.remove(&key(name)).unwrap();
        edit(&mut pod);
        pods.objects.insert(key(name), pod);
    }

    /// Does what a pass does for one pod.
    fn try_step(&mut self, name: &str, step: &Step, action: Action) -> Tried {
        let survey = survey(&self.pods);
        self.attempts.review(std::slice::from_ref(&self.policy), &survey);
        let key = key(name);
        let due = DueStep { policy: &self.policy, key: &key, pod: survey.pods.objects.get(&key).unwrap(), step };
        let mut has_started = false;
        let delay = self.attempts.try_now(due, &survey, || {
            has_started = true;
            action
        });
        Tried { has_started, delay }
    }

    fn starts(&mut self, name: &str, step: &Step) -> bool {
        self.try_step(name, step, endless()).has_started
    }

    async fn complete(&mut self, name: &str, step: &Step, acted: Acted) {
        assert!(self.try_step(name, step, ending_in(acted)).has_started);
        self.attempts.changed().await;
    }

    /// Resizes a pod `count` times with the same result, and returns the seconds of the pause after each.
    async fn pauses_after(&mut self, acted: Acted, count: usize) -> Vec<u64> {
        let resize = raise(Method::Resize);
        let mut pauses = vec![];
        for _ in 0..count {
            self.complete("web-1", &resize, acted.clone()).await;
            assert!(!self.starts("web-1", &resize));
            let paused_at = Instant::now();
            self.attempts.changed().await;
            pauses.push(paused_at.elapsed().as_secs());
        }
        pauses
    }

    /// Lets time pass as the controller does while a workload recovers.
    async fn wait(&mut self, duration: Duration) {
        let until = Instant::now() + duration;
        while Instant::now() < until {
            let _ = tokio::time::timeout_at(until, self.attempts.changed()).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_is_changed_back_is_resized_ever_less_often() {
    let mut scene = Scene::new();
    assert_eq!(scene.pauses_after(Ok(()), 8).await, [1, 4, 16, 64, 256, 1024, 3600, 3600]);
}

#[tokio::test(start_paused = true)]
async fn the_third_change_in_a_row_is_reported_as_a_fight() {
    let mut scene = Scene::new();
    let resize = raise(Method::Resize);
    scene.edit_pod("web-1", |pod| pod.meddler = Some("an autoscaler".into()));
    scene.pauses_after(Ok(()), 2).await;
    assert_eq!(scene.try_step("web-1", &resize, ending_in(Ok(()))).delay, None);
    scene.attempts.changed().await;
    let fight = Delay::Failing("it does not converge: an autoscaler keeps changing its resources".into());
    assert_eq!(scene.try_step("web-1", &resize, endless()).delay, Some(fight));
}

#[tokio::test(start_paused = true)]
async fn a_failing_change_backs_off_and_is_seldom_tried_after_the_deadline() {
    let mut scene = Scene::new();
    assert_eq!(scene.pauses_after(failed(), 10).await, [1, 2, 4, 8, 16, 32, 32, 32, 900, 900]);
    let tried = scene.try_step("web-1", &raise(Method::Resize), endless());
    assert_eq!(tried.delay, Some(Delay::Failing("refused".into())));
}

#[tokio::test(start_paused = true)]
async fn a_held_or_blocked_change_has_no_deadline() {
    let mut scene = Scene::new();
    let held = Err(NotDone::Held("no room".into()));
    assert_eq!(scene.pauses_after(held, 6).await, [1, 2, 4, 8, 16, 16]);
    let blocked = Err(NotDone::Blocked("forbidden".into()));
    assert_eq!(scene.pauses_after(blocked, 6).await, [32; 6]);
}

#[tokio::test(start_paused = true)]
async fn a_dropped_change_ends_a_run_of_failures() {
    let mut scene = Scene::new();
    assert_eq!(scene.pauses_after(failed(), 3).await, [1, 2, 4]);
    assert_eq!(scene.pauses_after(Err(NotDone::Dropped), 2).await, [1, 1]);
    assert_eq!(scene.pauses_after(failed(), 2).await, [1, 2]);
}

#[tokio::test(start_paused = true)]
async fn a_new_size_does_not_wait_for_the_pause_of_the_last() {
    let mut scene = Scene::new();
    scene.complete("web-1", &raise(Method::Resize), failed()).await;
    let tried = scene.try_step("web-1", &step(Method::Resize, "300m"), endless());
    assert!(tried.has_started);
    assert_eq!(tried.delay, None);
}

#[tokio::test(start_paused = true)]
async fn other_changes_cannot_crowd_out_a_raise() {
    let mut scene = Scene::new();
    let cut = step(Method::Resize, "50m");
    for index in 0..MOST_UNDER_WAY {
        let name = format!("worker-{index}");
        scene.add_pod(&name, "Deployment/worker");
        assert!(scene.starts(&name, &cut));
    }
    assert!(!scene.starts("web-1", &cut));
    assert!(scene.starts("web-2", &raise(Method::Resize)));
}

#[tokio::test(start_paused = true)]
async fn the_next_eviction_waits_until_the_successor_is_ready() {
    let mut scene = Scene::new();
    let evict = raise(Method::Evict);
    scene.complete("web-1", &evict, Ok(())).await;
    assert!(scene.starts("db-1", &evict));

    scene.pods.read().objects.remove(&key("web-1"));
    scene.wait(2 * BUDGET_LAG).await;
    assert!(!scene.starts("web-2", &evict));
    assert!(scene.attempts.recovering(&scene.policy.key).any(|workload| workload == "Deployment/web"));

    scene.add_pod("web-3", "Deployment/web");
    scene.edit_pod("web-3", |pod| pod.vitals.ready = false);
    assert!(!scene.starts("web-2", &evict));
    scene.edit_pod("web-3", |pod| pod.vitals.ready = true);
    assert!(scene.starts("web-2", &evict));
}

#[tokio::test(start_paused = true)]
async fn a_workload_that_was_scaled_down_is_not_waited_for_forever() {
    let mut scene = Scene::new();
    let evict = raise(Method::Evict);
    scene.complete("web-1", &evict, Ok(())).await;
    scene.pods.read().objects.remove(&key("web-1"));
    scene.wait(RECOVERS_WITHIN - RECHECK_RECOVERY).await;
    assert!(!scene.starts("web-2", &evict));
    scene.wait(2 * RECHECK_RECOVERY).await;
    assert!(scene.starts("web-2", &evict));
}

#[tokio::test(start_paused = true)]
async fn a_restart_is_the_only_disruption_in_its_namespace() {
    let mut scene = Scene::new();
    let evict = raise(Method::Evict);
    scene.complete("web-1", &raise(Method::Restart), Ok(())).await;
    assert!(!scene.starts("db-1", &evict));
    assert!(scene.starts("web-2", &raise(Method::Resize)));

    scene.edit_pod("web-1", |pod| pod.vitals.restarts += 1);
    assert!(!scene.starts("db-1", &evict), "the disruption budget has had no time to follow");
    scene.wait(2 * BUDGET_LAG).await;
    assert!(scene.starts("db-1", &evict));
    assert!(!scene.starts("web-2", &raise(Method::Restart)));
}

#[tokio::test(start_paused = true)]
async fn a_new_revision_calls_off_the_changes_of_the_last() {
    let mut scene = Scene::new();
    let resize = raise(Method::Resize);
    assert!(scene.starts("web-1", &resize));
    assert!(!scene.starts("web-1", &resize));
    scene.policy = policy();
    assert!(scene.starts("web-1", &resize));
}

#[tokio::test(start_paused = true)]
async fn a_success_is_reported_once() {
    let mut scene = Scene::new();
    let resize = raise(Method::Resize);
    scene.complete("web-1", &resize, failed()).await;
    assert!(!scene.attempts.take_success(&scene.policy.key));
    scene.complete("web-2", &resize, Ok(())).await;
    assert!(scene.attempts.take_success(&scene.policy.key));
    assert!(!scene.attempts.take_success(&scene.policy.key));
}
