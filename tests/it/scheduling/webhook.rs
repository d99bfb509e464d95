//! Tests of the optional admission webhook, called by a real API server.

use pennant::sandbox::cluster::ReservedPort;

use super::*;

const WEBHOOK_CONFIGURATION: (&str, &str) =
    ("ValidatingWebhookConfiguration", "admission.pennant.dev");

fn build_customization(name: &str, script: &str) -> Value {
    parse_flow_map(&format!(
        "apiVersion: config.karmada.io/v1alpha1, kind: ResourceInterpreterCustomization, \
         metadata: {{name: {name}}}, \
         spec: {{target: {{apiVersion: example.com/v1, kind: Widget}}, \
         customizations: {{retention: {{luaScript: '{script}'}}}}}}"
    ))
}

/// Waits until the webhook rejects `object`, and returns the error. The API server admits requests
/// while the webhook is unavailable.
#[track_caller]
fn wait_for_rejection(hub: &TestHub, object: &Value) -> String {
    let kind = format!("{}.{}", object.kind(), object.to_key().group_kind().group);
    let request = pennant::runtime::client::ApiRequest::apply(
        hub.build_object_path(&kind, "default", object.name()),
        object.to_string(),
    );
    let message = wait_until("the webhook rejects the object", || {
        hub.send_request(request.clone().with_param("dryRun", "All"))
            .err()
    })
    .to_string();
    assert!(message.contains("admission webhook"), "{message}");
    message
}

#[test]
fn webhook_rejects_invalid_objects_and_renews_certificate() {
    let port = ReservedPort::new(0).unwrap();
    let address = format!("127.0.0.1:{}", port.number());
    let flags = [
        "--leader-elect=false",
        "--webhook-listen",
        &address,
        "--webhook-url",
        &format!("https://{address}"),
    ];
    let hub = TestHub::start_on_server(TestServer::start_hub(), &flags);
    let invalid = build_customization("broken", "function Retain(");
    assert!(
        wait_for_rejection(&hub, &invalid)
            .contains("spec.customizations.retention.luaScript: line 1")
    );
    hub.apply_objects(build_customization(
        "first",
        "function Retain(o) return o end",
    ));
    hub.apply_objects(build_customization(
        "first",
        "function Retain(o, _) return o end",
    ));
    assert!(
        wait_for_rejection(
            &hub,
            &build_customization("second", "function Retain(o) return o end")
        )
        .contains("is also defined by ResourceInterpreterCustomization first")
    );
    let build_cluster = |name: &str| {
        parse_flow_map(&format!(
            "apiVersion: cluster.karmada.io/v1alpha1, kind: Cluster, metadata: {{name: {name}}}, \
             spec: {{id: same}}"
        ))
    };
    hub.apply_objects(build_cluster("one"));
    assert!(
        wait_for_rejection(&hub, &build_cluster("two"))
            .contains("spec.id: is already joined as one")
    );
    let typo = parse_flow_map(
        "apiVersion: policy.karmada.io/v1alpha1, kind: OverridePolicy, metadata: {name: typo}, \
         spec: {overrideRules: \
         [{variables: true, overriders: {plaintext: [{path: /data/a, operator: add, \
         value: '${cluster.regoin}'}]}}]}",
    );
    assert!(
        wait_for_rejection(&hub, &typo).contains("${cluster.regoin} is not a supported variable")
    );
    let database = parse_flow_map(
        "apiVersion: apps.kubeblocks.io/v1alpha1, kind: Cluster, metadata: {name: orders}, \
         spec: {clusterDefinitionRef: absent, terminationPolicy: Delete}",
    );
    assert!(wait_for_rejection(&hub, &database).contains("spec.clusterDefinitionRef"));

    let (kind, name) = WEBHOOK_CONFIGURATION;
    let get_ca_bundle =
        |configuration: &Value| configuration["webhooks"][0]["clientConfig"]["caBundle"].clone();
    let old_ca_bundle = get_ca_bundle(&hub.get_object(kind, "", name).unwrap());
    hub.patch_object(
        "Secret",
        "pennant-system",
        "webhook",
        json!({"stringData": {"tls.crt": "damaged"}}),
    );
    hub.wait_for_object(kind, "", name, |configuration| {
        get_ca_bundle(configuration) != old_ca_bundle
    });
    wait_for_rejection(&hub, &invalid);

    hub.kill_controller();
    hub.apply_objects(invalid);
    hub.restart_controller();
    hub.wait_for_deletion(kind, "", name);
}
