//! `wait` on templates whose revision only the hub can compute.

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::{AccessFixture, assert_contains};
use crate::harness::get_eu_member;

const SECRETS: &str = "
{apiVersion: v1, kind: Secret, metadata: {name: login}, stringData: {password: unset}}
---
apiVersion: policy.karmada.io/v1alpha1
kind: OverridePolicy
metadata: {name: login}
spec:
  resourceSelectors: [{apiVersion: v1, kind: Secret, name: login}]
  overrideRules:
    - overriders:
        plaintext: [{path: /data/password, operator: replace, valueFrom: {secretKeyRef: {name: source, key: password}}}]
";

/// Requires the database `orders` and its definition.
pub(super) fn assert_wait_follows_inputs(
    fixture @ AccessFixture {
        hub,
        namespace,
        directory,
        ..
    }: &AccessFixture,
) {
    let wait_as_tenant = |object: &str| {
        let command = format!("wait {object} --for applied --timeout 60s");
        fixture.run_pennant("editor", &command).expect_success()
    };
    let send_signal = |signal| hub.lock_controller().as_mut().unwrap().send_signal(signal);
    // The stored status is that of the previous revision while the controller is stopped.
    let assert_edit_is_awaited = |object: &str, edit: &dyn Fn() -> Value| {
        send_signal(Signal::STOP);
        let edited = edit();
        let output = hub.run_pennant(&[
            "wait",
            object,
            "-n",
            namespace,
            "--for=applied",
            "--timeout=2s",
        ]);
        send_signal(Signal::CONT);
        assert_eq!(output.exit_code, 1, "{edited}");
        assert_contains(&output.stderr, "timed out");
        wait_as_tenant(object);
    };

    for tier in ["silver", "gold"] {
        assert_edit_is_awaited("db/orders", &|| {
            hub.apply_objects(format!(
                "{{apiVersion: policy.karmada.io/v1alpha1, kind: OverridePolicy, metadata: {{name: tier, namespace: {namespace}}}, \
                 spec: {{resourceSelectors: [{{apiVersion: v1, kind: Service}}], \
                 overrideRules: [{{overriders: {{labelsOverrider: [{{operator: add, value: {{tier: {tier}}}}}]}}}}]}}}}"
            ))
        });
        let services = get_eu_member().list_objects("Service", namespace);
        assert_eq!(services[0]["metadata"]["labels"]["tier"], tier);
    }
    assert_edit_is_awaited("db/orders", &|| {
        hub.patch_object(
            "ConfigMap",
            "default",
            "store",
            json!({"data": {"conf": "edited"}}),
        )
    });

    let store_password = |password: &str| {
        let metadata = json!({"name": "source", "namespace": namespace});
        hub.apply_objects(json!({
            "apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"password": password},
        }))
    };
    store_password("first");
    std::fs::write(directory.join("secrets.yaml"), SECRETS).unwrap();
    fixture
        .run_pennant("editor", "apply -f secrets.yaml --cluster eu")
        .expect_success();
    wait_as_tenant("secret/login");
    assert_edit_is_awaited("secret/login", &|| store_password("second"));
    let secret = get_eu_member()
        .get_object("Secret", namespace, "login")
        .unwrap();
    assert_eq!(secret["data"]["password"], BASE64_STANDARD.encode("second"));
}
