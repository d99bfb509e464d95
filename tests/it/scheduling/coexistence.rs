//! Tests of member objects that a member's controllers or API server also modify.

use pennant::runtime::client::ApiRequest;
use pennant::sandbox::executables::Executable;

use super::*;
use crate::harness::{CommandRunner, assert_stays_true, get_eu_member, get_us_member};

const IMAGE_POINTER: &str = "/spec/template/spec/containers/0/image";

fn format_pod_template(tag: u32) -> String {
    format!("template: {{spec: {{containers: [{{name: app, image: 'shop:{tag}'}}]}}}}")
}

/// Updates the image to `tag`, waits until `member` has it, and asserts that every version of the
/// member object in between has `replicas`.
#[track_caller]
fn assert_update_retains_replicas(
    fixture: &SchedulingFixture,
    member: &TestServer,
    replicas: i64,
    spec: &str,
    tag: u32,
) {
    let history = member.record_watch_events("Deployment", &fixture.namespace);
    let deployment = fixture.apply_deployment(
        "web",
        &format!("spec: {{{}, {spec}}}", format_pod_template(tag)),
    );
    fixture.wait_for_field(member, &deployment, IMAGE_POINTER, format!("shop:{tag}"));
    assert_stays_true("spec.replicas on the member is unchanged", || {
        let counts: Vec<_> = history
            .get_applied_objects()
            .iter()
            .map(|version| version["spec"]["replicas"].clone())
            .collect();
        if counts.iter().all(|count| *count == replicas) {
            Ok(())
        } else {
            Err(format!("{counts:?}"))
        }
    });
}

#[test]
fn update_retains_replicas_set_by_autoscaler() {
    let fixture = SchedulingFixture::with_shared_hub();
    let deployment = fixture.apply_deployment("web", "spec: {replicas: 2}");
    fixture.apply_propagation_policy("p", &[&deployment], EU_US_PLACEMENT);
    fixture.wait_for_distribution(&deployment, "eu=2 us=2");
    let scale = get_eu_member().build_object_path("Deployment", &fixture.namespace, "web")
        + "/scale?fieldManager=kube-controller-manager";
    get_eu_member()
        .send_request(ApiRequest::merge_patch(
            scale,
            &json!({"spec": {"replicas": 5}}),
        ))
        .unwrap();
    assert_update_retains_replicas(&fixture, get_eu_member(), 5, "replicas: 2", 2);
    // Omitting `replicas` delegates the field to an autoscaler that has not written it yet.
    assert_update_retains_replicas(&fixture, get_us_member(), 2, "", 3);
    fixture.wait_until_applied(&deployment);
    assert_eq!(fixture.format_distribution(&deployment), "eu=5 us=2");
}

#[test]
fn retain_replicas_label_applies_per_member_through_override() {
    let fixture = SchedulingFixture::with_shared_hub();
    let label = "labelsOverrider: [{operator: add, \
        value: {resourcetemplate.karmada.io/retain-replicas: 'true'}}]";
    fixture.apply_override_policy(&format!(
        "{{targetCluster: {{clusterNames: [eu]}}, overriders: {{{label}}}}}"
    ));
    let deployment = fixture.apply_deployment("web", "spec: {replicas: 2}");
    fixture.apply_propagation_policy("p", &[&deployment], EU_US_PLACEMENT);
    fixture.wait_for_distribution(&deployment, "eu=2 us=2");
    for member in [get_eu_member(), get_us_member()] {
        member
            .run_kubectl(&[
                "scale",
                "deployment/web",
                "--replicas=5",
                "-n",
                &fixture.namespace,
            ])
            .expect_success();
    }
    fixture.wait_for_distribution(&deployment, "eu=5 us=2");
    assert_update_retains_replicas(&fixture, get_eu_member(), 5, "replicas: 3", 2);
}

#[test]
fn drift_correction_ignores_added_fields_and_backs_off_on_conflict() {
    let fixture = SchedulingFixture::with_shared_hub();
    let deployment = fixture.apply_deployment("web", "spec: {replicas: 2}");
    fixture.apply_propagation_policy("p", &[&deployment], EU_PLACEMENT);
    fixture.wait_until_applied(&deployment);
    let sidecar = "metadata: {annotations: {mesh: injected}}, \
        spec: {template: {spec: {containers: [{name: proxy, image: p}]}}}";
    let injected = get_eu_member().apply_objects_as(
        "mesh",
        fixture.build_object("apps/v1/Deployment", "web", sidecar),
    );
    assert_stays_true("the hub does not write the member object", || {
        fixture
            .get_member_object(get_eu_member(), &deployment)
            .as_ref()
            == Some(&injected)
    });

    let conflicting_update = fixture.build_object(
        "apps/v1/Deployment",
        "web",
        &format!("spec: {{{}}}", format_pod_template(9)),
    );
    let message = wait_until("the sync state is DriftLoop", || {
        get_eu_member().apply_objects_as("image-updater", &conflicting_update);
        let status = fixture.get_binding(&deployment)?.status;
        status
            .get_by_cluster("eu")
            .filter(|group| group.state == SyncState::DriftLoop)
            .map(|group| group.message.clone())
    });
    assert!(
        message.contains("image-updater") && message.contains("image"),
        "{message}"
    );
    let detail = fixture.run_pennant("status deploy/web").expect_success();
    assert!(detail.contains("drift corrected on eu at"), "{detail}");
    let live = fixture.wait_for_field(get_eu_member(), &deployment, IMAGE_POINTER, "shop:1");
    assert_eq!(
        live["spec"]["template"]["spec"]["containers"][1]["name"],
        "proxy"
    );
}

#[test]
fn apply_updates_and_removes_fields_of_adopted_object() {
    let fixture = SchedulingFixture::with_shared_hub();
    get_eu_member().wait_for_object("Namespace", "", &fixture.namespace, |_| true);
    let config_map =
        fixture.build_object("v1/ConfigMap", "settings", "data: {kept: a, dropped: b}");
    get_eu_member()
        .build_tool_command(Executable::Kubectl)
        .args(["apply", "-f", "-"])
        .run_with_input(config_map.to_string())
        .expect_success();
    fixture.hub.apply_objects(&config_map);
    fixture.apply_propagation_policy(
        "p",
        &[&config_map],
        &format!("{EU_PLACEMENT}, conflictResolution: Overwrite"),
    );
    fixture.wait_until_applied(&config_map);
    fixture.apply_object("v1/ConfigMap", "settings", "data: {kept: c}");
    fixture.wait_for_field(get_eu_member(), &config_map, "/data", json!({"kept": "c"}));
}

#[test]
fn update_retains_member_assigned_addresses_ports_and_volumes() {
    let fixture = SchedulingFixture::with_shared_hub();
    let format_service_spec = |second: &str| {
        format!(
            "spec: {{type: NodePort, ports: [{{name: a, port: 80}}, {{name: b, port: 81, {second}}}]}}"
        )
    };
    let format_pvc_spec = |size: &str| {
        format!(
            "spec: {{accessModes: [ReadWriteOnce], storageClassName: {}, \
             resources: {{requests: {{storage: {size}}}}}}}",
            fixture.namespace
        )
    };
    let service =
        fixture.apply_object("v1/Service", "web", &format_service_spec("nodePort: 30011"));
    let headless = fixture.apply_object("v1/Service", "peers", "spec: {clusterIP: None}");
    let pvc = fixture.apply_object("v1/PersistentVolumeClaim", "data", &format_pvc_spec("1Gi"));
    fixture.apply_propagation_policy("p", &[&service, &headless, &pvc], EU_PLACEMENT);
    fixture.wait_for_field(get_eu_member(), &headless, "/spec/clusterIP", "None");
    let first = fixture.wait_for_field(get_eu_member(), &service, "/spec/ports/1/nodePort", 30011);
    let managed_fields = first["metadata"]["managedFields"].to_string();
    assert!(
        managed_fields.matches("f:nodePort").count() == 1 && !managed_fields.contains("clusterIP"),
        "{managed_fields}"
    );
    fixture.apply_object("v1/Service", "web", &format_service_spec("nodePort: 30012"));
    let second = fixture.wait_for_field(get_eu_member(), &service, "/spec/ports/1/nodePort", 30012);
    assert_eq!(
        [&first["spec"]["ports"][0], &first["spec"]["clusterIP"]],
        [&second["spec"]["ports"][0], &second["spec"]["clusterIP"]]
    );

    // The API server allows only a bound PVC to expand. The hub gets that phase from the member.
    let build_storage_class = |is_expandable: bool| {
        json!({
            "apiVersion": "storage.k8s.io/v1",
            "kind": "StorageClass",
            "metadata": {"name": fixture.namespace},
            "provisioner": "x",
            "allowVolumeExpansion": is_expandable,
        })
    };
    get_eu_member().apply_objects(build_storage_class(false));
    fixture.wait_until_applied(&pvc);
    let bound = get_eu_member().patch_object(
        "PersistentVolumeClaim",
        &fixture.namespace,
        "data",
        json!({"spec": {"volumeName": "disk"}}),
    );
    get_eu_member().patch_status(
        "PersistentVolumeClaim",
        &fixture.namespace,
        "data",
        json!({"phase": "Bound"}),
    );
    fixture.wait_for_field(fixture.hub, &pvc, "/status/phase", "Bound");
    fixture.apply_object(
        "v1/PersistentVolumeClaim",
        "data",
        &format!(
            "metadata: {{annotations: {{pennant.dev/recreate: 'true'}}}}, {}",
            format_pvc_spec("2Gi")
        ),
    );
    assert!(
        fixture
            .wait_for_sync_state(&pvc, "eu", SyncState::Failed)
            .contains("must support resize")
    );
    get_eu_member().delete_object("Service", &fixture.namespace, "peers");
    fixture.wait_for_distribution(&headless, "eu");
    get_eu_member().apply_objects(build_storage_class(true));
    let expanded = fixture.wait_for_field(
        get_eu_member(),
        &pvc,
        "/spec/resources/requests/storage",
        "2Gi",
    );
    assert_eq!(
        (
            expanded.get_metadata_field("uid"),
            &expanded["spec"]["volumeName"]
        ),
        (bound.get_metadata_field("uid"), &json!("disk"))
    );
}

#[test]
fn immutable_field_change_fails_without_recreate_annotation() {
    let fixture = SchedulingFixture::with_shared_hub();
    let format_pvc_templates = |size: &str| {
        let spec = format!(
            "{{accessModes: [ReadWriteOnce], resources: {{requests: {{storage: {size}}}}}}}"
        );
        format!("[{{metadata: {{name: data}}, spec: {spec}}}]")
    };
    let spec = format!(
        "spec: {{volumeClaimTemplates: {}}}",
        format_pvc_templates("1Gi")
    );
    let stateful_set =
        fixture
            .hub
            .apply_objects(fixture.build_workload("StatefulSet", "store", &spec));
    fixture.apply_propagation_policy("p", &[&stateful_set], EU_PLACEMENT);
    fixture.wait_until_applied(&stateful_set);
    let original = fixture
        .get_member_object(get_eu_member(), &stateful_set)
        .unwrap();
    // The hub's API server would reject this update of the template, so an override makes it.
    let patch = format!(
        "{{path: /spec/volumeClaimTemplates, operator: replace, value: {}}}",
        format_pvc_templates("2Gi")
    );
    let rules = format!(
        "resourceSelectors: [{{apiVersion: apps/v1, kind: StatefulSet}}], \
         overrideRules: [{{overriders: {{plaintext: [{patch}]}}}}]"
    );
    fixture.apply_object(
        "policy.karmada.io/v1alpha1/OverridePolicy",
        "grow",
        &format!("spec: {{{rules}}}"),
    );
    let message = fixture.wait_for_sync_state(&stateful_set, "eu", SyncState::Failed);
    assert!(
        message.contains("an immutable field changed") && message.contains("pennant.dev/recreate"),
        "{message}"
    );
    assert_stays_true("the member object is unchanged", || {
        fixture
            .get_member_object(get_eu_member(), &stateful_set)
            .as_ref()
            == Some(&original)
    });

    fixture
        .run_kubectl("annotate statefulset store pennant.dev/recreate=true")
        .expect_success();
    let recreated = fixture.wait_for_field(
        get_eu_member(),
        &stateful_set,
        "/spec/volumeClaimTemplates/0/spec/resources/requests/storage",
        "2Gi",
    );
    assert_ne!(
        recreated.get_metadata_field("uid"),
        original.get_metadata_field("uid")
    );
}

fn write_job_completion(fixture: &SchedulingFixture, member: &TestServer, succeeded: i64) {
    let conditions = ["SuccessCriteriaMet", "Complete"]
        .map(|condition_type| json!({"type": condition_type, "status": "True"}));
    let status = json!({
        "succeeded": succeeded,
        "startTime": "2026-01-01T00:00:00Z",
        "completionTime": "2026-01-01T00:01:00Z",
        "conditions": conditions,
    });
    member.patch_status("Job", &fixture.namespace, "batch", status);
}

#[test]
fn divided_job_reruns_only_when_template_is_recreated() {
    let hub = TestHub::start_with_members();
    let fixture = SchedulingFixture::new(&hub);
    let pod =
        "template: {spec: {restartPolicy: Never, containers: [{name: app, image: 'shop:1'}]}}";
    let manifest = fixture.build_object(
        "batch/v1/Job",
        "batch",
        &format!("spec: {{parallelism: 3, completions: 9, ttlSecondsAfterFinished: 1, {pod}}}"),
    );
    let job = hub.apply_objects(&manifest);
    let weights = "[{targetCluster: {clusterNames: [eu]}, weight: 2}, \
        {targetCluster: {clusterNames: [us]}, weight: 1}]";
    fixture.apply_propagation_policy(
        "p",
        &[&job],
        &format!("placement: {{replicaScheduling: {{weightPreference: {{staticWeightList: {weights}}}}}}}"),
    );
    let first = fixture.wait_for_field(get_eu_member(), &job, "/spec/completions", 6);
    fixture.wait_for_field(get_us_member(), &job, "/spec/completions", 3);
    assert_eq!(
        (
            &first["spec"]["parallelism"],
            &first["spec"]["ttlSecondsAfterFinished"]
        ),
        (&json!(2), &Value::Null)
    );
    assert!(
        !first["spec"]
            .to_string()
            .contains(job.get_metadata_field("uid"))
    );

    // The Job on eu completes and is deleted while the one on us runs. Then the hub restarts.
    write_job_completion(&fixture, get_eu_member(), 6);
    fixture.wait_for_sync_state(&job, "eu", SyncState::Finished);
    assert_eq!(
        fixture.wait_for_field(&hub, &job, "/status/succeeded", 6)["status"]["conditions"],
        Value::Null
    );
    get_eu_member().delete_object("Job", &fixture.namespace, "batch");
    assert_stays_true("the completed Job is not recreated on eu", || {
        fixture.format_distribution(&job) == "us"
    });
    hub.restart_controller();
    write_job_completion(&fixture, get_us_member(), 3);
    fixture
        .run_kubectl("wait job/batch --for=condition=Complete --timeout=90s")
        .expect_success();
    fixture.wait_for_field(&hub, &job, "/status/succeeded", 9);
    fixture.apply_propagation_policy(
        "p",
        &[&job],
        "placement: {clusterAffinity: {clusterNames: [ap, eu]}}",
    );
    assert_stays_true("the completed Job is not rescheduled", || {
        fixture.format_distribution(&job) == "us"
    });

    hub.delete_object("Job", &fixture.namespace, "batch");
    hub.apply_objects(&manifest);
    fixture.wait_for_distribution(&job, "eu ap");
}
