use super::*;
use crate::api::cluster::ClusterStatus;
use crate::controller::member::ProbeOutcome;

fn build_credential(name: &str) -> Value {
    build_object(
        api::SECRET,
        CLUSTER_NAMESPACE,
        name,
        json!({"data": {"token": "dG9rZW4="}}),
    )
}

/// Reports the stored status of `cluster`, with `kubernetes_version`.
fn report_cluster_status(hub: &mut HubFixture, cluster: &str, kubernetes_version: &str) {
    let stored = hub
        .state
        .cache
        .context
        .get_cluster(cluster)
        .unwrap()
        .status
        .clone();
    let status = ClusterStatus {
        kubernetes_version: kubernetes_version.into(),
        ..stored
    };
    hub.send_event(HubEvent::ClusterStatusesReceived(vec![(
        cluster.into(),
        status,
    )]));
}

fn take_cluster_patches(hub: &mut HubFixture) -> Vec<ClusterPatch> {
    take_effects!(hub, HubEffect::PatchCluster(patch) => *patch)
}

#[test]
fn standby_emits_no_write_until_leadership() {
    let mut hub = HubFixture::new_standby();
    hub.apply_object(build_credential("eu"));
    hub.apply_object(build_config_map("settings", "v1"));
    hub.advance_millis(60_000);
    let is_local = |effect: &HubEffect| {
        matches!(
            effect,
            HubEffect::RefreshDiscovery | HubEffect::SetNeedsCapacity(_)
        )
    };
    assert!(hub.environment.effects.iter().all(is_local));

    hub.send_event(HubEvent::LeadershipAcquired);
    assert!(
        expect_one(take_effects!(hub, HubEffect::ConnectMember(connection) => connection))
            .secret
            .is_some()
    );
    let renewals = expect_one(take_effects!(hub, HubEffect::UpdateTokenRenewals(event) => *event));
    assert!(matches!(renewals, WatcherEvent::Listed(secrets) if secrets.len() == 1));
}

#[test]
fn secret_deletion_clears_member_credential_and_token_renewal() {
    let mut hub = HubFixture::new_leader();
    hub.apply_object(build_credential("eu"));
    hub.environment.effects.clear();
    hub.delete_object(build_credential("eu"));
    assert!(
        expect_one(take_effects!(hub, HubEffect::ConnectMember(connection) => connection))
            .secret
            .is_none()
    );
    let renewals = expect_one(take_effects!(hub, HubEffect::UpdateTokenRenewals(event) => *event));
    assert!(matches!(renewals, WatcherEvent::Deleted(_)));
}

#[test]
fn rejoined_cluster_receives_work_again() {
    let mut hub = HubFixture::new_leader();
    hub.propagate_config_map("settings");
    hub.delete_object(build_cluster("eu"));
    assert_eq!(
        take_effects!(hub, HubEffect::DisconnectMember(cluster) => cluster),
        [Arc::from("eu")]
    );
    hub.apply_object(build_cluster("eu"));
    hub.complete_metadata_list();
    hub.complete_metadata_list();
    assert_eq!(hub.take_works().len(), 1);
}

#[test]
fn cluster_status_patch_contains_only_changed_fields() {
    let mut hub = HubFixture::new_leader();
    report_cluster_status(&mut hub, "eu", "");
    assert!(take_cluster_patches(&mut hub).is_empty());
    report_cluster_status(&mut hub, "eu", "v1.37.0");
    let patch = expect_one(take_cluster_patches(&mut hub));
    assert_eq!(
        patch.change,
        ClusterChange::Status(json!({"kubernetesVersion": "v1.37.0"}))
    );

    // A second report waits for the patch that is in flight.
    report_cluster_status(&mut hub, "eu", "v1.37.1");
    assert!(take_cluster_patches(&mut hub).is_empty());
    hub.send_event(HubEvent::ClusterPatched {
        cluster: patch.cluster,
        result: Ok(()),
    });
    assert_eq!(take_cluster_patches(&mut hub).len(), 1);
}

#[test]
fn taint_policy_is_suspended_until_threshold_after_majority_probe_failure() {
    let mut hub = HubFixture::new_leader();
    hub.send_event(HubEvent::ProbeOutcomesReceived(vec![(
        "eu".into(),
        ProbeOutcome::Failed,
    )]));
    let spec = json!({
        "addOnConditions": [{"conditionType": "Ready", "operator": "In", "statusValues": ["True"]}],
        "taints": [{"key": "example.com/test", "effect": "NoSchedule"}],
    });
    hub.apply_object(build_object(
        api::CLUSTER_TAINT_POLICY,
        "",
        "test",
        json!({"spec": spec}),
    ));
    hub.send_event(HubEvent::ProbeOutcomesReceived(vec![(
        "eu".into(),
        ProbeOutcome::Succeeded {
            started_at: tokio::time::Instant::now(),
        },
    )]));
    hub.advance_clock(FAILURE_THRESHOLD_TIMEOUT);
    report_cluster_status(&mut hub, "eu", "");
    assert!(take_cluster_patches(&mut hub).is_empty());

    hub.advance_millis(1);
    report_cluster_status(&mut hub, "eu", "");
    let ClusterChange::Spec(spec) = expect_one(take_cluster_patches(&mut hub)).change else {
        panic!("expected a spec patch")
    };
    assert_eq!(spec["taints"][0]["key"], "example.com/test");
}
