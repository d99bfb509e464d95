use super::*;

impl HubFixture {
    /// Responds to the one pending round of the barrier, and returns the resources that it listed.
    pub(super) fn respond_to_barrier(&mut self) -> Vec<KnownResource> {
        let requests = self.respond_to_sync_requests().into_iter();
        requests
            .filter_map(|request| match request {
                SyncRequest::List(resource) => Some(resource),
                _ => None,
            })
            .collect()
    }

    /// A marker is stored without a watch event.
    fn respond_to_sync_requests(&mut self) -> Vec<SyncRequest> {
        let requests =
            expect_one(take_effects!(self, HubEffect::ListMetadata(requests) => requests));
        let mut lists = Vec::new();
        for request in requests.clone() {
            if let SyncRequest::WriteMarker(_, key) = &request {
                let version = self.allocate_version();
                self.stored_versions.insert(key.clone(), version);
            }
            let objects = (self.stored_versions.iter())
                .filter(|(key, _)| request.get_resource().matches_key(key))
                .filter(|(key, _)| match &request {
                    SyncRequest::List(_) => true,
                    SyncRequest::ListNamespace(_, namespace) => key.namespace() == &**namespace,
                    SyncRequest::Get(_, only) | SyncRequest::WriteMarker(_, only) => only == *key,
                })
                .map(|(key, version)| (key.clone(), *version))
                .collect();
            lists.push(MetadataList {
                request,
                objects,
                resource_version: self.last_version,
            });
        }
        self.send_event(HubEvent::MetadataListed(Ok(lists)));
        requests
    }
}

fn count_metadata_lists(hub: &mut HubFixture) -> usize {
    take_effects!(hub, HubEffect::ListMetadata(_) => ()).len()
}

#[test]
fn barrier_blocks_first_write_until_watch_delivers_listed_policy() {
    let mut hub = HubFixture::new_leader();
    let undelivered_policy = hub.store_object(build_override_policy("settings"));
    hub.apply_object(build_config_map("settings", "v1"));
    hub.complete_metadata_list();
    assert!(hub.take_binding_writes().is_empty());

    hub.send_object_event(undelivered_policy, ObjectEventKind::Applied);
    let write = expect_one(hub.take_binding_writes());
    assert_eq!(
        write.plan.groups[0].manifests()[0].parse_object()["metadata"]["labels"]["tier"],
        "gold"
    );
}

#[test]
fn barrier_blocks_first_write_until_watch_delivers_deletion() {
    let mut hub = HubFixture::new_leader();
    hub.apply_object(build_cluster("us"));
    hub.stored_versions
        .remove(&api::CLUSTER.build_key("", "us"));
    hub.apply_object(build_config_map("settings", "v1"));
    hub.complete_metadata_list();
    assert!(hub.take_binding_writes().is_empty());

    // The deletion can itself change the placement, so it needs another list.
    hub.delete_object(build_cluster("us"));
    hub.complete_metadata_list();
    let write = expect_one(hub.take_binding_writes());
    assert_eq!(write.plan.binding.unwrap().list_target_clusters(), ["eu"]);
}

#[test]
fn barrier_does_not_admit_template_created_after_list_started() {
    let mut hub = HubFixture::new_leader();
    hub.apply_object(build_config_map("first", "v1"));
    hub.apply_object(build_config_map("second", "v1"));
    for expected_name in ["first", "second"] {
        hub.complete_metadata_list();
        assert_eq!(
            expect_one(hub.take_binding_writes()).template.name(),
            expected_name
        );
    }
}

#[test]
fn barrier_repeats_list_after_catch_up_timeout() {
    let mut hub = HubFixture::new_leader();
    hub.store_object(build_override_policy("settings"));
    hub.apply_object(build_config_map("settings", "v1"));
    hub.complete_metadata_list();
    hub.advance_millis(999);
    assert_eq!(count_metadata_lists(&mut hub), 0);
    hub.advance_millis(1);
    assert_eq!(count_metadata_lists(&mut hub), 1);
    assert!(hub.take_binding_writes().is_empty());
}

#[test]
fn barrier_retries_failed_list_after_backoff() {
    let mut hub = HubFixture::new_leader();
    hub.apply_object(build_config_map("settings", "v1"));
    assert_eq!(count_metadata_lists(&mut hub), 1);
    hub.send_event(HubEvent::MetadataListed(Err(build_error(
        StatusCode::INTERNAL_SERVER_ERROR,
    ))));
    hub.advance_millis(999);
    assert_eq!(count_metadata_lists(&mut hub), 0);
    hub.advance_millis(1);
    hub.complete_metadata_list();
    assert_eq!(hub.take_binding_writes().len(), 1);
}

#[test]
fn barrier_lists_namespaces_and_crds_only_for_removal() {
    let mut hub = HubFixture::new_leader();
    hub.apply_object(build_config_map("settings", "v1"));
    let resources = hub.complete_metadata_list();
    assert!(
        [api::NAMESPACE, api::CRD, api::ROLLOUT_POLICY]
            .iter()
            .all(|resource| !resources.contains(resource))
    );
    let write = expect_one(hub.take_binding_writes());
    hub.complete_binding_write(write);

    hub.delete_object(build_config_map("settings", "v1"));
    assert!(hub.take_binding_writes().is_empty());
    let resources = hub.complete_metadata_list();
    assert!(resources.contains(&api::NAMESPACE) && resources.contains(&api::CRD));
    assert_eq!(hub.take_binding_writes().len(), 1);
}

/// 20 override policies in the namespace `shop`.
fn build_many_policies() -> impl Iterator<Item = Value> {
    (0..20).map(|index| {
        let mut policy = build_override_policy("other");
        policy["metadata"]["name"] = format!("policy-{index:02}").into();
        policy
    })
}

#[test]
fn barrier_waits_for_marker_instead_of_listing_many_policies() {
    let mut hub = HubFixture::new_leader();
    let policies: Vec<Value> = build_many_policies().collect();
    for policy in &policies {
        hub.apply_object(policy.clone());
    }
    let undelivered_policy = hub.store_object(build_override_policy("settings"));
    hub.apply_object(build_config_map("settings", "v1"));
    let requests = hub.respond_to_sync_requests();
    let marked_key = policies[0].to_key();
    assert!(requests.contains(&SyncRequest::WriteMarker(api::OVERRIDE_POLICY, marked_key)));
    assert!(!requests.contains(&SyncRequest::List(api::OVERRIDE_POLICY)));

    hub.send_object_event(undelivered_policy, ObjectEventKind::Applied);
    assert!(hub.take_binding_writes().is_empty());
    hub.apply_object(policies[0].clone());
    let write = expect_one(hub.take_binding_writes());
    let manifest = write.plan.groups[0].manifests()[0].parse_object();
    assert_eq!(manifest.get_label("tier"), Some("gold"));
}

#[test]
fn barrier_lists_only_namespace_of_template_beside_other_policies() {
    let mut hub = HubFixture::new_leader();
    for mut policy in build_many_policies() {
        policy["metadata"]["namespace"] = "tenant".into();
        hub.apply_object(policy);
    }
    let mut tenant_policy = build_propagation_policy("configmaps", "ConfigMap");
    let mut tenant_template = build_config_map("settings", "v1");
    for object in [&mut tenant_policy, &mut tenant_template] {
        object["metadata"]["namespace"] = "tenant".into();
    }
    hub.apply_object(tenant_policy);
    hub.apply_object(build_config_map("settings", "v1"));
    hub.apply_object(tenant_template);
    let requests = hub.respond_to_sync_requests();
    assert!(requests.contains(&SyncRequest::ListNamespace(
        api::OVERRIDE_POLICY,
        "shop".into()
    )));
    assert_eq!(
        expect_one(hub.take_binding_writes()).template.namespace(),
        "shop"
    );

    // That round proved nothing for another namespace.
    let requests = hub.respond_to_sync_requests();
    assert!((requests.iter()).any(|request| matches!(request, SyncRequest::WriteMarker(..))));
}

#[test]
fn barrier_writes_no_marker_if_initial_list_is_newer_than_templates() {
    for (list_revision, expected_marker_count) in [(1000, 0), (1, 1)] {
        let mut hub = HubFixture::new_leader();
        let objects = [
            build_cluster("eu"),
            build_propagation_policy("configmaps", "ConfigMap"),
            build_config_map("settings", "v1"),
        ];
        let objects = objects.into_iter().chain(build_many_policies());
        let stored: Vec<Value> = objects.map(|object| hub.store_object(object)).collect();
        hub.restart_state(&stored, Vec::new(), list_revision);
        let requests = hub.respond_to_sync_requests().into_iter();
        let markers = requests.filter(|request| matches!(request, SyncRequest::WriteMarker(..)));
        assert_eq!(markers.count(), expected_marker_count);
    }
}

#[test]
fn barrier_reads_only_namespace_of_removed_template() {
    let mut hub = HubFixture::new_leader();
    hub.propagate_config_map("settings");
    let build_namespace = |name: &str| {
        let mut namespace = build_object(api::NAMESPACE, "", name, json!({}));
        namespace["metadata"]["labels"] = json!({api::labels::SKIP_AUTO_PROPAGATION: "true"});
        namespace
    };
    for index in 0..20 {
        hub.apply_object(build_namespace(&format!("team-{index}")));
    }
    hub.apply_object(build_namespace("shop"));
    let mut terminating = build_namespace("shop");
    terminating["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z".into();
    let undelivered_namespace = hub.store_object(terminating);
    hub.delete_object(build_config_map("settings", "v1"));
    let requests = hub.respond_to_sync_requests();
    assert!(requests.contains(&SyncRequest::Get(
        api::NAMESPACE,
        undelivered_namespace.to_key()
    )));
    assert!(!requests.contains(&SyncRequest::List(api::NAMESPACE)));
    assert!(hub.take_binding_writes().is_empty());

    hub.send_object_event(undelivered_namespace, ObjectEventKind::Applied);
    assert!(hub.take_binding_writes().is_empty());
    assert_eq!(
        take_effects!(hub, HubEffect::DeleteBinding(_) => ()).len(),
        1
    );
}
