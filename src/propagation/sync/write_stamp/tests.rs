use super::ManifestSource::{CreatedTemplate, DeletedTemplate, EditedTemplate, PinnedRevision};
use super::*;

fn build_origin(key: &str, cluster_uid: &str) -> HubOrigin {
    HubOrigin::new(
        &hmac::Key::new(hmac::HMAC_SHA256, key.as_bytes()),
        cluster_uid,
    )
}

fn build_stamp(applied_at_ms: i64, template_version: u64, checkpoint: &str) -> WriteStamp {
    WriteStamp {
        applied_at_ms,
        template_digest: 7,
        template_version,
        checkpoint: Checkpoint::parse_text(checkpoint).unwrap(),
        is_edit_checkpointed: false,
        origin: build_origin("key", "etcd"),
    }
}

/// The guard of term 900, for a template that was applied at time 50 with version 20.
fn build_guard(source: ManifestSource) -> WriteGuard {
    let log = CheckpointLog::from_annotation("100.3,200.1");
    let now = Timestamp::from_millisecond(900).unwrap();
    WriteGuard {
        stamp: build_stamp(50, 20, "200.1"),
        history: Arc::new(HubHistory::new(build_origin("key", "etcd"), log, now)),
        source,
        ..WriteGuard::default()
    }
}

#[test]
fn write_is_newer_only_if_its_template_version_or_checkpoint_was_lost() {
    for (case, stamp, expected) in [
        ("same state", build_stamp(50, 20, "200.1"), [false; 3]),
        ("no checkpoint", build_stamp(50, 20, "0.0"), [false; 3]),
        ("earlier term", build_stamp(50, 20, "100.2"), [false; 3]),
        ("current term", build_stamp(50, 20, "900.5"), [false; 3]),
        (
            "clock stepped back",
            build_stamp(99, 10, "100.3"),
            [false; 3],
        ),
        (
            "lost edit",
            build_stamp(60, 30, "200.1"),
            [true, true, false],
        ),
        (
            "lost edit in the same second",
            build_stamp(50, 21, "200.1"),
            [true, true, false],
        ),
        ("lost checkpoint", build_stamp(50, 20, "200.2"), [true; 3]),
        ("lost term", build_stamp(50, 20, "300.1"), [true; 3]),
        (
            "lost term before a logged one",
            build_stamp(50, 20, "150.1"),
            [true; 3],
        ),
        (
            "applied again with a lower version",
            build_stamp(40, 30, "300.1"),
            [false, true, true],
        ),
        (
            "applied again with a higher version",
            build_stamp(60, 10, "300.1"),
            [false, true, true],
        ),
    ] {
        let actual = [EditedTemplate, PinnedRevision, DeletedTemplate]
            .map(|source| build_guard(source).is_newer_write(&stamp));
        assert_eq!(actual, expected, "{case}");
    }
}

#[test]
fn checkpointed_edit_is_newer_only_if_its_checkpoint_was_lost() {
    for (checkpoint, expected) in [("200.1", false), ("200.2", true)] {
        let stamp = WriteStamp {
            is_edit_checkpointed: true,
            ..build_stamp(51, 30, checkpoint)
        };
        assert_eq!(WriteStamp::from_annotation(&stamp.to_string()), Some(stamp));
        assert_eq!(build_guard(EditedTemplate).is_newer_write(&stamp), expected);
    }
}

#[test]
fn version_of_another_template_is_not_compared() {
    let guard = build_guard(EditedTemplate);
    for (checkpoint, expected) in [("200.1", false), ("300.1", true)] {
        let stamp = WriteStamp {
            template_digest: 8,
            ..build_stamp(60, 30, checkpoint)
        };
        assert_eq!(guard.is_newer_write(&stamp), expected);
    }
}

#[test]
fn approval_covers_only_writes_up_to_approved_time() {
    let guard = WriteGuard {
        approved_until_ms: Some(60),
        ..build_guard(PinnedRevision)
    };
    assert!(!guard.is_newer_write(&build_stamp(60, 30, "300.1")));
    assert!(guard.is_newer_write(&build_stamp(61, 30, "300.1")));
}

#[test]
fn write_from_another_etcd_is_newer_until_restored_template_is_edited() {
    let build_foreign_stamp = |key| WriteStamp {
        origin: build_origin(key, "other etcd"),
        ..build_stamp(40, 10, "0.0")
    };
    let backup_stamp = build_foreign_stamp("key");
    assert!(build_guard(CreatedTemplate).is_newer_write(&backup_stamp));
    assert!(!build_guard(EditedTemplate).is_newer_write(&backup_stamp));

    let rebuilt_stamp = build_foreign_stamp("other key");
    let mut guard = build_guard(CreatedTemplate);
    assert!(!guard.is_newer_write(&rebuilt_stamp));
    guard.is_binding_restored = true;
    assert!(guard.is_newer_write(&rebuilt_stamp));
}

#[test]
fn checkpoint_log_is_bounded_and_contains_evicted_terms() {
    let mut log = CheckpointLog::default();
    for term in 1..=2000 {
        log.append_checkpoint(term * 10);
        log.append_checkpoint(term * 10);
    }
    assert_eq!(log.0.len(), MAX_LOGGED_TERMS);
    assert_eq!(CheckpointLog::from_annotation(&log.to_string()), log);
    for (text, expected) in [
        ("10.2", true),
        ("20000.2", true),
        ("20000.3", false),
        ("19995.1", false),
    ] {
        let checkpoint = Checkpoint::parse_text(text).unwrap();
        assert_eq!(log.contains_checkpoint(checkpoint), expected, "{text}");
    }
}

#[test]
fn term_follows_logged_terms_after_clock_steps_back() {
    let log = CheckpointLog::from_annotation("5000.1");
    let history = HubHistory::new(HubOrigin::default(), log, Timestamp::UNIX_EPOCH);
    assert_eq!(history.term, 5001);
}

#[test]
fn stamp_round_trips_and_rejects_malformed_text() {
    let stamp = build_stamp(1_800_000_000_000, u64::MAX, "1800000000000.2");
    let text = stamp.to_string();
    assert_eq!(WriteStamp::from_annotation(&text), Some(stamp));
    let overflowing_text = text.replacen("1800000000000", &i64::MAX.to_string(), 1);
    for text in ["", "1/2", "a/b/c/d/e/f", &overflowing_text] {
        assert_eq!(WriteStamp::from_annotation(text), None, "{text}");
    }
}
