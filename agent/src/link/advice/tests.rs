use shipshape_proto::v1::Described;
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::*;

const USAGE_INTERVAL: Duration = Duration::from_secs(30);

struct Hub {
    requests: mpsc::Receiver<AdviceRequest>,
    responses: mpsc::UnboundedSender<Result<AdviceResponse, Status>>,
}

impl Hub {
    async fn answer(&mut self, response: AdviceResponse) {
        assert!(self.requests.recv().await.unwrap().wants_pushes);
        self.responses.send(Ok(response)).unwrap();
    }

    fn push(&self, response: AdviceResponse) {
        self.responses.send(Ok(AdviceResponse { is_pushed: true, ..response })).unwrap();
    }
}

fn advice_for(workload: &str) -> AdviceResponse {
    let advice = Described { namespace: "shop".into(), name: workload.into(), json: "{}".into() };
    AdviceResponse { advice: vec![advice], ..AdviceResponse::default() }
}

/// Runs a standby's stream for as long as `script` plays the hub.
async fn with_standby(script: impl AsyncFnOnce(Hub, &AdviceCache)) {
    let cache = AdviceCache::new(USAGE_INTERVAL);
    let (request_sender, requests) = mpsc::channel(1);
    let (responses, received) = mpsc::unbounded_channel();
    tokio::select! {
        Err(status) = exchange(&cache, None, request_sender, UnboundedReceiverStream::new(received)) => panic!("{status}"),
        () = script(Hub { requests, responses }, &cache) => {}
    }
}

#[tokio::test(start_paused = true)]
async fn pushed_advice_counts_as_soon_as_it_is_whole() {
    with_standby(async |mut hub, cache| {
        let started = Instant::now();
        let mut writes = cache.subscribe();
        hub.answer(AdviceResponse::default()).await;
        writes.changed().await.unwrap();

        hub.push(AdviceResponse { has_more: true, ..advice_for("Deployment/a") });
        hub.push(advice_for("Deployment/b"));
        writes.changed().await.unwrap();

        assert!(cache.fresh("shop", "Deployment/a").is_some() && cache.fresh("shop", "Deployment/b").is_some());
        assert_eq!(started.elapsed(), Duration::ZERO);
        assert!(hub.requests.is_empty());
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn an_agent_with_no_news_asks_twice_a_minute_and_its_advice_stays_fresh() {
    with_standby(async |mut hub, cache| {
        let started = Instant::now();
        hub.answer(advice_for("Deployment/a")).await;
        for _ in 0..10 {
            hub.answer(AdviceResponse::default()).await;
            assert!(cache.fresh("shop", "Deployment/a").is_some());
        }
        assert_eq!(started.elapsed().as_secs(), 300);
    })
    .await;
}
