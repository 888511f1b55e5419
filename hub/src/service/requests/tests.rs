use shipshape_crds::status::Phase;
use shipshape_proto::v1::{Answer, question::Subject};

use super::{ANSWER_WITHIN, NoAnswer, SMALL_BYTES};
use crate::{
    db,
    service::{statuses::Origin, testing::*},
};

#[tokio::test]
async fn each_question_is_sent_once_and_its_result_keeps_its_place() {
    let service = service().await;
    let mut listener = service.listen(REPLICA).await.unwrap();
    add_cluster(&service, "new", "").await;
    let east = join_cluster(&service, "east", "").await;
    let questions = vec![
        ("east".into(), Subject::ComingWithinSeconds(1)),
        ("new".into(), Subject::ComingWithinSeconds(1)),
        ("east".into(), Subject::ComingWithinSeconds(2)),
    ];
    let agent = async {
        while service.orders_for_replica(REPLICA).await.unwrap()[0].request.is_none() {
            listener.changed().await.unwrap();
        }
        for question in service.take_questions(east).await.unwrap() {
            let error = if question.subject == Some(Subject::ComingWithinSeconds(1)) { "" } else { "too far ahead" };
            let answer = Answer { id: question.id, error: error.into(), message: "none".into(), ..Answer::default() };
            service.note_answer(east, &answer).await.unwrap();
        }
        assert_eq!(service.take_questions(east).await.unwrap(), []);
    };
    let (results, ()) = tokio::join!(service.ask(questions), agent);
    let results = results.unwrap();
    assert_eq!(results[0].as_ref().unwrap().message, "none");
    assert_eq!(results[1].as_ref().unwrap_err().to_string(), "the cluster is not connected");
    assert_eq!(results[2].as_ref().unwrap_err().to_string(), "too far ahead");
}

#[tokio::test]
async fn an_expired_question_is_not_sent_and_another_cluster_cannot_answer_it() {
    let service = service().await;
    let east = add_cluster(&service, "east", "").await;
    let west = add_cluster(&service, "west", "").await;
    let request = db::requests::NewRequest { cluster_id: east, question: vec![] };
    let id = db::requests::insert(&service.pool, &[request], ANSWER_WITHIN).await.unwrap()[0];
    execute(&service, "UPDATE requests SET expires_at = now() - interval '1 second'").await;
    assert_eq!(service.take_questions(east).await.unwrap(), []);
    service.note_answer(west, &Answer { id, ..Answer::default() }).await.unwrap();
    assert!(db::requests::take_answers(&service.pool, &[id]).await.unwrap().is_empty());
}

#[tokio::test]
async fn clusters_that_share_statements_each_get_their_own_question_and_give_their_own_answer() {
    let service = service().await;
    let mut listener = service.listen(REPLICA).await.unwrap();
    let texts = ["a".to_owned(), "b".repeat(SMALL_BYTES + 1), "c".to_owned(), "d".to_owned()];
    let mut cluster_ids = vec![];
    let mut questions = vec![];
    for (number, text) in texts.iter().enumerate() {
        let cluster = format!("cluster-{number}");
        cluster_ids.insert(0, join_cluster(&service, &cluster, "").await);
        questions.push((cluster, Subject::FreeVolume(text.clone())));
    }
    let agents = async {
        while service.orders_for_replica(REPLICA).await.unwrap()[0].request.is_none() {
            listener.changed().await.unwrap();
        }
        let taken = service.take_questions_of(&cluster_ids).await.unwrap();
        let answers = cluster_ids.iter().zip(taken).map(|(cluster_id, mut questions)| {
            let question = questions.remove(0);
            let Some(Subject::FreeVolume(message)) = question.subject else { panic!("{question:?}") };
            (*cluster_id, Answer { id: question.id, message, ..Answer::default() })
        });
        service.note_answers(answers.collect()).await.unwrap();
    };
    let (results, ()) = tokio::join!(service.ask(questions), agents);
    assert_eq!(Vec::from_iter(results.unwrap().into_iter().map(|answer| answer.unwrap().message)), texts);
}

#[test]
fn a_time_out_says_how_long_the_hub_waited() {
    assert_eq!(NoAnswer::TimedOut.to_string(), "the cluster did not answer in 30s");
}

#[tokio::test]
async fn only_a_cluster_that_says_so_holds_a_policy() {
    let service = service().await;
    let east = add_cluster(&service, "east", "").await;
    let west = add_cluster(&service, "west", "").await;
    let policy = cleanup_policy("maps", 60);
    apply(&service, &policy, "*").await;
    report(&service, east, Phase::Held).await;
    report(&service, west, Phase::Active).await;
    assert_eq!(service.holding(&key_of(&policy), Origin::Hub).await.unwrap(), ["east"]);
    assert!(service.holding(&key_of(&policy), Origin::Local).await.unwrap().is_empty());
}

#[tokio::test]
async fn only_a_deletion_is_archived_and_it_may_have_lost_its_manifest() {
    let service = service().await;
    let actions = "INSERT INTO actions (id, cluster, lane, at, dry_run, policy_kind, policy, policy_revision, author, reason,
                                        api_version, kind, namespace, name, uid, manifest)
                   SELECT repeat(digit, 32)::uuid, 'east', lane, now(), false, '', '', 1, '', '', 'v1', 'Pod', 'shop', 'web', '', manifest
                   FROM (VALUES ('1', 1, '{}'), ('2', 1, NULL), ('3', 2, NULL)) given (digit, lane, manifest)";
    execute(&service, actions).await;
    let archived = async |id: &str| service.archived(id, &admin()).await;
    let kept = archived(&"1".repeat(32)).await.unwrap();
    assert_eq!(service.read_archive(kept.id).await.unwrap().unwrap(), "{}");
    assert_eq!(archived(&"2".repeat(32)).await.unwrap().bytes, None);
    assert_refused(archived(&"3".repeat(32)).await, "there is no deletion");
    assert_refused(archived("not an id").await, "there is no deletion");
}
