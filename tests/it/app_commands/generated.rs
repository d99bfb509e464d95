//! The values that depend on how the real helm is run: certificates, ciphertexts and integers.

use base64::prelude::{BASE64_STANDARD, Engine};
use pennant::api::object::ObjectExt;
use pennant::api::secret::decode_secret_text;
use serde_json::{Value, json};

use super::sources::{run_in_namespace, wait_for_setting};
use super::{create_chart_copy, write_file};
use crate::harness::{TestHub, assert_stays_true, get_eu_member};

const TEMPLATE: &str = r#"
{{- $certificate := genSelfSignedCertWithKey .Values.host nil (list .Values.host) 365 (genPrivateKey "ecdsa") }}
apiVersion: v1
kind: ConfigMap
metadata: {name: generated}
data:
  greeting: {{ .Values.greeting | quote }}
  certificate: {{ $certificate.Cert | quote }}
  key: {{ $certificate.Key | quote }}
  ciphertext: {{ encryptAES "key" .Values.host | quote }}
  random: {{ randBytes 32 | quote }}
  numbers: "{{ .Values.fromFile }} {{ range .Values.sizes }}{{ index . "max.bytes" }}{{ end }}"
"#;

/// Makes the only stored certificate due in `delay_seconds`, so that only the hub's timer renews it.
fn advance_renewal_time(hub: &TestHub, delay_seconds: i64) {
    let read_values =
        |secret: &Value| serde_json::from_str::<Value>(&decode_secret_text(secret, "values")?).ok();
    let (secret, mut values) = (hub.list_objects("Secret", "pennant-system").into_iter())
        .filter_map(|secret| read_values(&secret).map(|values| (secret, values)))
        .find(|(_, values)| values["certificates"].is_object())
        .unwrap();
    let renewal_time = jiff::Timestamp::now() + jiff::SignedDuration::from_secs(delay_seconds);
    values["certificates"]["renewAt"] = json!(renewal_time);
    let data = json!({"data": {"values": BASE64_STANDARD.encode(values.to_string())}});
    hub.patch_object("Secret", "pennant-system", secret.name(), data);
}

pub fn check_renewal_and_integers(hub: &TestHub) {
    let (namespace, member) = (&hub.create_namespace("generated"), get_eu_member());
    let directory = create_chart_copy("generated");
    write_file(&directory, "chart/templates/objects.yaml", TEMPLATE);
    let values = write_file(&directory, "values.yaml", "fromFile: 2000000");
    let apply_chart = |greeting: &str, host: &str| {
        let command = format!(
            r"app apply web --chart {}/chart -C eu --values {values} --set greeting={greeting},host={host},sizes[0].max\.bytes=1048576",
            directory.display()
        );
        run_in_namespace(hub, namespace, &command).expect_success();
        wait_for_setting(member, namespace, "generated", "greeting", greeting)["data"].take()
    };
    let list_changed_keys = |old: &Value, new: &Value| {
        let keys = ["certificate", "key", "ciphertext", "random"].into_iter();
        Vec::from_iter(keys.filter(|key| old[key] != new[key])).join(" ")
    };
    let installed = apply_chart("first", "a.example");
    assert_eq!(installed["numbers"], "2e+06 1048576");
    let upgraded = apply_chart("second", "a.example");
    assert_eq!(list_changed_keys(&installed, &upgraded), "");
    let renamed = apply_chart("third", "b.example");
    assert_eq!(
        list_changed_keys(&upgraded, &renamed),
        "certificate key ciphertext"
    );

    advance_renewal_time(hub, 3);
    let renewed = member.wait_for_object("ConfigMap", namespace, "generated", |object| {
        object["data"] != renamed
    });
    assert_eq!(
        list_changed_keys(&renamed, &renewed["data"]),
        "certificate key"
    );

    hub.apply_objects(format!(
        "{{apiVersion: pennant.dev/v1alpha1, kind: RolloutPolicy, metadata: {{name: all, namespace: {namespace}}},
          spec: {{resourceSelectors: [{{apiVersion: pennant.dev/v1alpha1, kind: Application}}], waves: [{{name: all}}]}}}}"
    ));
    let wait_for_rollout = |phase: &str, revision: u64| {
        hub.wait_for_object(
            "Rollout",
            namespace,
            "web-application.pennant.dev",
            |rollout| {
                rollout["status"]["phase"] == phase && rollout["status"]["revision"] == revision
            },
        );
    };
    wait_for_rollout("Complete", 1);
    let undone = apply_chart("undone", "b.example");
    wait_for_rollout("Complete", 2);
    run_in_namespace(hub, namespace, "rollout undo web").expect_success();
    wait_for_setting(member, namespace, "generated", "greeting", "third");
    advance_renewal_time(hub, 0);
    assert_stays_true("a renewal does not repeat the undone revision", || {
        let object = member.get_object("ConfigMap", namespace, "generated");
        object.unwrap()["data"]["greeting"] == "third"
    });
    hub.wait_for_object("Application", namespace, "web", |application| {
        (application["status"]["warnings"].to_string()).contains("are not renewed until")
    });
    run_in_namespace(hub, namespace, "rollout retry web").expect_success();
    member.wait_for_object("ConfigMap", namespace, "generated", |object| {
        list_changed_keys(&undone, &object["data"]) == "certificate key"
    });
}
