//! The journal on a real SQLite file.

use futures::FutureExt;
use jiff::{SignedDuration, Timestamp};
use shipshape_proto::v1::{Content, Ending, Lane};

use super::*;

fn intent(id: &str) -> Intent {
    Intent { id: id.into(), reason: "x".repeat(60), ..Default::default() }
}

async fn with_writer<T>(journal: &Journal, work: impl Future<Output = T>) -> T {
    tokio::select! {
        result = work => result,
        never = journal.write() => match never {},
    }
}

#[tokio::test]
async fn a_reopened_journal_has_its_id_its_entries_and_its_open_intents() {
    let folder = tempfile::tempdir().unwrap();
    let journal = Journal::open(folder.path(), 1 << 20).await.unwrap();
    assert!(Journal::open(folder.path(), 1 << 20).await.is_err());
    journal.bind("one").await.unwrap();
    with_writer(&journal, async {
        journal.intend(intent("a"), None).await.unwrap();
        journal.intend(intent("b"), None).await.unwrap();
        journal.conclude(Outcome { intent_id: "a".into(), ..Default::default() }).await.unwrap();
    })
    .await;
    journal.acknowledge(2).await.unwrap();
    let id = journal.id().to_owned();
    let bytes = journal.bytes();
    drop(journal);

    let journal = Journal::open(folder.path(), 1 << 20).await.unwrap();
    assert_eq!(journal.id(), id);
    assert_eq!(journal.bytes(), bytes);
    assert!(journal.bind("another").await.is_err());
    assert!(journal.bind("one").await.is_ok());
    assert_eq!(journal.sequence.load(Ordering::Relaxed), 3);
    assert_eq!(journal.open_intents().await.unwrap(), [intent("b")]);
    let (entries, _) = journal.oldest().await.unwrap();
    assert_eq!(entries.iter().map(|entry| entry.sequence).collect::<Vec<_>>(), [3]);
}

#[tokio::test]
async fn a_full_journal_refuses_intents_until_it_is_drained() {
    let folder = tempfile::tempdir().unwrap();
    let journal = Journal::open(folder.path(), 50).await.unwrap();
    with_writer(&journal, async {
        journal.intend(intent("a"), None).await.unwrap();
        assert!(matches!(journal.intend(intent("b"), None).await, Err(JournalError::Full)));
        journal.conclude(Outcome { intent_id: "a".into(), ..Default::default() }).await.unwrap();
        journal.acknowledge(2).await.unwrap();
        let huge = Intent { manifest: "x".repeat(LARGEST_ENTRY), ..intent("c") };
        assert!(matches!(journal.intend(huge, None).await, Err(JournalError::TooLarge)));
        journal.intend(intent("b"), None).await.unwrap();
    })
    .await;
    let (entries, _) = journal.oldest().await.unwrap();
    assert_eq!(entries[0].sequence, 3);
}

#[tokio::test]
async fn a_damaged_entry_keeps_its_number_and_holds_up_no_other() {
    let folder = tempfile::tempdir().unwrap();
    let journal = Journal::open(folder.path(), 1 << 20).await.unwrap();
    with_writer(&journal, async {
        journal.intend(intent("a"), None).await.unwrap();
        journal.intend(intent("b"), None).await.unwrap();
    })
    .await;
    let damage =
        "UPDATE entries SET body = x'ff' WHERE sequence = 1; UPDATE open_intents SET body = x'ff' WHERE id = 'a'";
    sqlx::raw_sql(damage).execute(&journal.pool).await.unwrap();
    let (entries, _) = journal.oldest().await.unwrap();
    assert_eq!(
        Vec::from_iter(entries.iter().map(|entry| (entry.sequence, entry.record.is_some()))),
        [(1, false), (2, true)]
    );
    assert_eq!(journal.open_intents().await.unwrap(), [intent("b")]);
}

const DAY: SignedDuration = SignedDuration::from_hours(24);

/// Journals a deletion on this day of 1970, and its outcome if it has one.
async fn delete(journal: &Journal, id: &str, day: i32, manifest: &str, ending: Option<Ending>) {
    let at = Some((Timestamp::UNIX_EPOCH + DAY * day).into());
    let deletion = Intent { at, lane: Lane::Deletions.into(), manifest: manifest.into(), ..intent(id) };
    let outcome = ending.map(|ending| Outcome {
        intent_id: id.into(),
        intended_at: at,
        ending: ending.into(),
        ..Default::default()
    });
    with_writer(journal, journal.intend(deletion, outcome)).await.unwrap();
}

async fn listed_ids(state_dir: &Path) -> Vec<String> {
    let deletions = JournalReader::open(state_dir).await.unwrap().deletions(usize::MAX, |_| true).await.unwrap();
    deletions.into_iter().map(|deletion| deletion.id).collect()
}

#[tokio::test]
async fn an_open_intent_holds_neither_the_manifest_nor_the_contents() {
    let folder = tempfile::tempdir().unwrap();
    let journal = Journal::open(folder.path(), 1 << 20).await.unwrap();
    let whole = Intent { manifest: "{}".into(), contents: vec![Content::default()], ..intent("a") };
    with_writer(&journal, journal.intend(whole.clone(), None)).await.unwrap();
    assert_eq!(journal.open_intents().await.unwrap(), [intent("a")]);
    let (entries, _) = journal.oldest().await.unwrap();
    assert_eq!(entries[0].record.clone().unwrap().record, Some(Record::Intent(Box::new(whole))));
}

#[tokio::test]
async fn trimming_keeps_each_archive_for_seven_days_and_drops_the_rest() {
    let folder = tempfile::tempdir().unwrap();
    let journal = Journal::open(folder.path(), 1 << 20).await.unwrap();
    delete(&journal, "old", 0, "{}", Some(Ending::Done)).await;
    delete(&journal, "young", 2, "{}", Some(Ending::Done)).await;
    delete(&journal, "unarchived", 3, "", Some(Ending::Done)).await;
    delete(&journal, "refused", 3, "{}", Some(Ending::NotDone)).await;
    delete(&journal, "unconfirmed", 4, "{}", Some(Ending::Unconfirmed)).await;
    delete(&journal, "open", 4, "{}", None).await;

    let mut trimmer = trim::Trimmer::default();
    let mut trim_on = async |day: i32| {
        while trimmer.step(&journal, Timestamp::UNIX_EPOCH + DAY * day).await.unwrap() {}
        let (entries, _) = journal.oldest().await.unwrap();
        Vec::from_iter(entries.iter().map(|entry| entry.sequence))
    };
    assert_eq!(trim_on(8).await, [3, 4, 9, 10, 11]);
    assert_eq!(listed_ids(folder.path()).await, ["open", "unconfirmed", "young"]);
    assert_eq!(trim_on(10).await, [9, 10, 11]);
    assert!(trim_on(12).await.is_empty());
    assert_eq!(journal.bytes(), 0);
}

#[tokio::test]
async fn a_full_journal_with_no_hub_refuses_only_further_archives() {
    let folder = tempfile::tempdir().unwrap();
    let journal = Journal::open(folder.path(), 50).await.unwrap().with_custody(Custody::JournalOnly);
    delete(&journal, "a", 0, "{}", Some(Ending::Done)).await;
    let archiving = Intent { manifest: "{}".into(), ..intent("b") };
    assert!(matches!(journal.intend(archiving, None).await, Err(JournalError::FullOfArchives)));
    delete(&journal, "c", 0, "", Some(Ending::Done)).await;
}

#[tokio::test]
async fn a_reader_beside_the_agent_finds_the_version_that_was_deleted() {
    let folder = tempfile::tempdir().unwrap();
    assert!(matches!(JournalReader::open(folder.path()).await, Err(ReadError::NoJournal(_))));
    let journal = Journal::open(folder.path(), 1 << 20).await.unwrap();
    delete(&journal, "changed", 0, "judged", None).await;
    delete(&journal, "unarchived", 0, "", Some(Ending::Done)).await;
    delete(&journal, "refused", 0, "judged", Some(Ending::NotDone)).await;
    let outcome = Outcome {
        intent_id: "changed".into(),
        ending: Ending::Done.into(),
        manifest: "newer".into(),
        ..Default::default()
    };
    with_writer(&journal, journal.conclude(outcome)).await.unwrap();

    let mut reader = JournalReader::open(folder.path()).await.unwrap();
    assert_eq!(reader.archive("changed").await.unwrap(), "newer");
    assert!(matches!(reader.archive("unarchived").await, Err(ReadError::NotArchived(_))));
    assert!(matches!(reader.archive("refused").await, Err(ReadError::UnknownDeletion(_))));
    reader.note_restored("changed", Timestamp::UNIX_EPOCH).unwrap();
    let restorable = reader.deletions(1, |deletion| deletion.restorable).await.unwrap();
    assert_eq!(restorable[0].restored_at, Some(Timestamp::UNIX_EPOCH));
    assert_eq!(reader.deletions(1, |_| true).await.unwrap().len(), 1);
}

#[tokio::test]
async fn outcomes_wait_for_company_and_an_intent_does_not() {
    let write = |record| PendingWrite { records: vec![record], done: oneshot::channel().0 };
    let (sender, mut queue) = mpsc::channel(QUEUE);
    let mut writes = vec![write(Record::Outcome(Outcome::default()))];
    sender.send(write(Record::Outcome(Outcome::default()))).await.unwrap();
    assert_eq!(gather_outcomes(&mut queue, &mut writes).now_or_never(), None);

    sender.send(write(Record::Intent(Box::new(intent("a"))))).await.unwrap();
    assert_eq!(gather_outcomes(&mut queue, &mut writes).now_or_never(), Some(()));
    assert_eq!(writes.len(), 3);
}
