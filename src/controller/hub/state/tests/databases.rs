use super::*;
use crate::database::render::DatabaseCatalog;
use crate::database::render::labels::FINALIZER;

fn take_database_tasks(hub: &mut HubFixture) -> Vec<(DatabaseTaskId, DatabaseRequest)> {
    take_effects!(hub, HubEffect::RunDatabaseTask { id, request } => (id, *request))
}

/// Delivers a database that is being deleted and has no binding, so only its finalizer remains.
fn start_hub_with_deleting_database() -> HubFixture {
    let mut hub = HubFixture::new_leader();
    let mut database = build_object(api::DATABASE, "shop", "orders", json!({"spec": {}}));
    database["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z".into();
    database["metadata"]["finalizers"] = json!([FINALIZER, "example.com/other"]);
    hub.apply_object(database);
    for resource in DatabaseCatalog::KINDS
        .into_iter()
        .filter(|resource| *resource != api::DATABASE)
    {
        assert!(
            take_database_tasks(&mut hub).is_empty(),
            "{} is not listed yet",
            resource.kind
        );
        hub.send_empty_list(build_template_watch_key(resource));
        if hub
            .environment
            .effects
            .iter()
            .any(|effect| matches!(effect, HubEffect::ListMetadata(_)))
        {
            hub.complete_metadata_list();
        }
    }
    hub
}

#[test]
fn database_deletion_removes_only_own_finalizer_after_catalog_sync() {
    let mut hub = start_hub_with_deleting_database();
    let (_, request) = expect_one(take_database_tasks(&mut hub));
    let DatabaseRequest::RemoveFinalizer { patch, .. } = request else {
        panic!("expected a finalizer removal")
    };
    assert_eq!(patch.finalizers, ["example.com/other"]);
}

#[test]
fn database_task_backoff_doubles_up_to_maximum() {
    let mut hub = start_hub_with_deleting_database();
    for expected_millis in [100, 200, 400, 800, 1600, 3200, 6400, 10_000, 10_000] {
        let (id, _) = expect_one(take_database_tasks(&mut hub));
        let result = Err(build_error(StatusCode::FORBIDDEN).into());
        hub.send_event(HubEvent::DatabaseTaskCompleted { id, result });
        hub.advance_millis(expected_millis * 3 / 4 - 1);
        assert!(
            take_database_tasks(&mut hub).is_empty(),
            "backoff of {expected_millis} ms"
        );
        hub.advance_millis(expected_millis / 4 + 1);
    }
}
