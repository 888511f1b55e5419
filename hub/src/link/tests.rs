//! A replica's streams and sessions against a real database. Each change is made past the replica, as another would.

use futures::{FutureExt, stream::BoxStream};
use serde_json::json;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tonic::Code;
use uuid::Uuid;

use super::{deliveries::Deliveries, *};
use crate::{
    metrics::Metrics,
    service::{
        Reader, Service, Share,
        fixtures::{deployment, describe},
        peer,
        testing::{add_cluster, admin, apply, cleanup_policy, hello, selector, service},
    },
};

/// A replica that listens, and the enrolled cluster `east`.
struct Replica {
    service: Service,
    link: Arc<Link>,
    east: i32,
    peer: Arc<Peer>,
    _following: AbortOnDropHandle<sqlx::Result<()>>,
}

/// An agent's end of an advice stream.
struct Agent {
    requests: mpsc::UnboundedSender<Result<AdviceRequest, Status>>,
    responses: BoxStream<'static, Result<AdviceResponse, Status>>,
}

impl Replica {
    async fn start() -> Self {
        let service = service().await;
        let east = add_cluster(&service, "east", "").await;
        let peer = Arc::new(peer("east"));
        service.enrol(b"east", "uid", &peer.key).await.unwrap();
        let sessions = Arc::new(Sessions::new());
        let listener = service.listen(sessions.replica).await.unwrap();
        let metrics = Arc::new(Metrics::new(None));
        let link = Link::new(service.clone(), sessions.clone(), metrics, Duration::ZERO, CancellationToken::new());
        let following_service = service.clone();
        let following = tokio::spawn(async move { sessions.follow_changes(&following_service, listener).await });
        Self { service, link: Arc::new(link), east, peer, _following: AbortOnDropHandle::new(following) }
    }

    async fn connect(&self) -> Agent {
        let (requests, sent) = mpsc::unbounded_channel();
        let body = framing::respond(UnboundedReceiverStream::new(sent)).into_body();
        let stream = AdviceStream::open(self.link.clone(), self.peer.clone(), Requests::new(body)).await.unwrap();
        Agent { requests, responses: stream.into_responses().boxed() }
    }

    async fn add_workload(&self, name: &str) {
        describe(&self.service, self.east, vec![deployment(name, 1, json!({}))]).await;
    }
}

impl Agent {
    async fn ask(&mut self, wants_pushes: bool) -> Result<AdviceResponse, Status> {
        self.requests.send(Ok(AdviceRequest { wants_pushes, ..AdviceRequest::default() })).unwrap();
        self.next().await
    }

    async fn next(&mut self) -> Result<AdviceResponse, Status> {
        let response = tokio::time::timeout(Duration::from_secs(60), self.responses.next()).await;
        response.expect("the hub sent nothing").unwrap()
    }
}

fn names(response: &AdviceResponse) -> Vec<&str> {
    response.advice.iter().map(|advice| advice.name.as_str()).collect()
}

#[tokio::test]
async fn new_advice_is_pushed_once_to_each_stream_that_wants_it_and_waits_for_one_that_does_not() {
    let replica = Replica::start().await;
    replica.add_workload("old").await;
    let mut leader = replica.connect().await;
    let mut standby = replica.connect().await;
    let mut poller = replica.connect().await;
    for (agent, wants_pushes) in [(&mut leader, true), (&mut standby, true), (&mut poller, false)] {
        assert_eq!(names(&agent.ask(wants_pushes).await.unwrap()), ["Deployment/old"]);
    }

    replica.add_workload("new").await;

    for agent in [&mut leader, &mut standby] {
        let pushed = agent.next().await.unwrap();
        assert!(pushed.is_pushed);
        assert_eq!(names(&pushed), ["Deployment/new"]);
        assert_eq!(agent.ask(true).await.unwrap().advice, []);
    }
    let answer = poller.ask(false).await.unwrap();
    assert!(!answer.is_pushed);
    assert_eq!(names(&answer), ["Deployment/new"]);
}

#[tokio::test]
async fn a_push_that_fills_a_response_is_followed_by_another_even_if_nothing_is_left() {
    let replica = Replica::start().await;
    let mut agent = replica.connect().await;
    agent.ask(true).await.unwrap();
    let workloads = (0..1000).map(|number| deployment(&number.to_string(), 1, json!({})));
    describe(&replica.service, replica.east, workloads.collect()).await;

    let first = agent.next().await.unwrap();
    let second = agent.next().await.unwrap();
    assert!(first.has_more && !second.has_more);
    assert_eq!((first.advice.len(), second.advice.len()), (1000, 0));
}

#[tokio::test]
async fn a_request_with_no_news_needs_no_connection_to_the_database() {
    let replica = Replica::start().await;
    let mut agent = replica.connect().await;
    agent.ask(true).await.unwrap();
    let _connections = replica.service.exhaust(Share::Uploads).await;
    assert_eq!(agent.ask(true).await.unwrap(), AdviceResponse::default());
}

#[tokio::test]
async fn an_advice_stream_ends_when_its_cluster_is_removed() {
    let replica = Replica::start().await;
    let mut agent = replica.connect().await;
    agent.ask(true).await.unwrap();
    replica.service.remove_cluster("east", &admin()).await.unwrap();
    assert_eq!(agent.next().await.unwrap_err().code(), Code::PermissionDenied);
}

#[tokio::test]
async fn a_replica_that_has_lost_its_database_keeps_no_advice_fresh() {
    let replica = Replica::start().await;
    let mut agent = replica.connect().await;
    agent.ask(false).await.unwrap();
    replica.link.sessions.end_all();
    assert_eq!(agent.ask(false).await.unwrap_err().code(), Code::Aborted);
}

#[tokio::test]
async fn an_advice_stream_holds_its_admission_until_its_first_answer() {
    let replica = Replica::start().await;
    let free = replica.link.admissions.available_permits();
    let mut agent = replica.connect().await;
    assert_eq!(replica.link.admissions.available_permits(), free - 1);
    agent.ask(true).await.unwrap();
    assert_eq!(replica.link.admissions.available_permits(), free);
}

#[tokio::test]
async fn a_session_hears_of_a_halt_from_before_it_was_followed_and_is_fenced_by_a_newer_one() {
    let replica = Replica::start().await;
    let sessions = &replica.link.sessions;
    let hello = hello();
    let open = || replica.service.open_session(replica.east, Uuid::new_v4(), sessions.replica, &hello);
    let orders = open().await.unwrap();
    replica.service.halt(&selector("*"), &admin()).await.unwrap();

    let mut older = sessions.follow(orders);
    older.wait_for(|orders| !orders.halt_id.is_empty()).await.unwrap();

    let mut newer = sessions.follow(open().await.unwrap());
    older.changed().await.unwrap_err();
    assert!(newer.changed().now_or_never().is_none());
}

#[tokio::test]
async fn what_is_read_as_a_change_equals_what_is_read_whole_and_like_clusters_share_it() {
    let service = service().await;
    let east = add_cluster(&service, "east", "env=prod").await;
    let west = add_cluster(&service, "west", "env=prod").await;
    let deliveries = Deliveries::new(&service);
    let load = async |cluster_id, last| deliveries.load(cluster_id, last).await.unwrap().unwrap();
    let mut last = load(east, None).await;
    // Each step is a list of applies, with the policies that the cluster then has.
    let steps = [
        (vec![("maps", 60, "*")], vec!["maps"]),
        (vec![("jobs", 60, "*")], vec!["jobs", "maps"]),
        (vec![("maps", 90, "*")], vec!["jobs", "maps"]),
        (vec![("jobs", 60, "env=dev")], vec!["maps"]),
        (vec![("maps", 60, "env=dev"), ("pods", 60, "*")], vec!["pods"]),
        (vec![], vec!["pods"]),
    ];
    for (applies, expected) in steps {
        for (name, ttl_seconds, clusters) in &applies {
            apply(&service, &cleanup_policy(name, *ttl_seconds), clusters).await;
        }
        let reader = Reader { cluster_id: east, known_generation: Some(last.generation.number as i64) };
        let desired = service.read_desired(&[reader]).await.unwrap().remove(0).unwrap();
        assert_eq!(desired.changed_policies.is_some(), applies.len() == 1);

        last = load(east, Some(last)).await;
        assert_eq!(Vec::from_iter(last.set.ids.keys().map(|key| key.name.as_str())), expected);
        assert!(Arc::ptr_eq(&last.set, &load(west, None).await.set));
    }
}
