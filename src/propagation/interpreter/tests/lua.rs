//! Tests of Lua hooks and their sandbox limits.

use super::status::aggregate_members;
use super::*;
use crate::api::health::ResourceHealth;

const WIDGET: &str = "example.com/v1/Widget";

fn build_customization(name: &str, kind: &str, scripts: &[(&str, &str)]) -> Value {
    let (api_version, kind) = kind.rsplit_once('/').unwrap();
    let hooks: Value = scripts
        .iter()
        .map(|(key, script)| (*key, json!({"luaScript": script})))
        .collect();
    json!({
        "metadata": {"name": name},
        "spec": {"target": {"apiVersion": api_version, "kind": kind}, "customizations": hooks},
    })
}

fn build_registry(scripts: &[(&str, &str)]) -> InterpreterRegistry {
    let mut registry = InterpreterRegistry::default();
    registry
        .insert_customization(&build_customization("widgets", WIDGET, scripts))
        .unwrap();
    registry
}

/// Runs `body` as a Lua function whose argument `o` is an object with `fields`.
fn run_lua_body(body: &str, fields: &str) -> Result<Value, String> {
    let registry = build_registry(&[(
        "statusReflection",
        &format!("function ReflectStatus(o) {body} end"),
    )]);
    registry
        .reflect_status(&build_object(WIDGET, fields))
        .map_err(|error| error.to_string())
}

#[test]
fn hooks_replace_builtin_rules() {
    let registry = build_registry(&[
        (
            "replicaResource",
            "local kube = require('kube')
             function GetReplicas(o) return o.spec.size, \
             kube.accuratePodRequirements(o.spec.template) end",
        ),
        (
            "replicaRevision",
            "function ReviseReplica(o, n) o.spec.size = n return o end",
        ),
        (
            "retention",
            "function Retain(o, live) o.spec.paused = live.spec.paused return o end",
        ),
        (
            "healthInterpretation",
            "function InterpretHealth(o) return o.status.up == o.spec.size end",
        ),
        (
            "statusReflection",
            "function ReflectStatus(o) return {up = o.status.up} end",
        ),
        (
            "statusAggregation",
            "function AggregateStatus(o, items)
               o.status = {up = 0, observedGeneration = o.metadata.generation}
               for _, item in ipairs(items) do o.status.up = o.status.up + item.status.up end
               return o
             end",
        ),
        (
            "dependencyInterpretation",
            "function GetDependencies(o)
                 return require('kube').getPodDependencies(o.spec.template, o.metadata.namespace)
             end",
        ),
    ]);
    let pod = "template: {spec: {serviceAccountName: robot, containers: [{resources: {requests: \
               {cpu: 500m}}}]}}";
    let template = build_object(
        WIDGET,
        &format!("metadata: {{generation: 3}}, spec: {{size: 5, {pod}}}"),
    );
    let build_live_widget = |up: i64| {
        build_object(
            WIDGET,
            &format!("spec: {{size: 2, paused: true}}, status: {{up: {up}}}"),
        )
    };

    let workload = registry.get_workload(&template).unwrap().unwrap();
    assert_eq!(
        (workload.replicas, workload.requests["cpu"].to_millis()),
        (5, 500)
    );
    assert_eq!(
        registry.revise_replicas(template.clone(), 2).unwrap()["spec"]["size"],
        2
    );
    assert_eq!(
        registry
            .retain_fields(template.clone(), &build_live_widget(2))
            .unwrap()["spec"]["paused"],
        true
    );
    assert_eq!(
        registry.get_dependencies(&template).unwrap()[0].name,
        "robot"
    );
    assert_eq!(
        [2, 1].map(|up| registry.observe_status(&build_live_widget(up)).health),
        [ResourceHealth::Healthy, ResourceHealth::Unhealthy]
    );
    assert_eq!(
        aggregate_members(
            &registry,
            &template,
            &[(true, build_live_widget(2)), (true, build_live_widget(1))]
        ),
        parse_flow_map("up: 3, observedGeneration: 3")
    );
    // A hook cannot advance `observedGeneration` before every member object is current.
    assert_eq!(
        aggregate_members(
            &registry,
            &template,
            &[(true, build_live_widget(2)), (false, build_live_widget(1))]
        ),
        parse_flow_map("up: 3, observedGeneration: 0")
    );
}

#[test]
fn converter_round_trips_json_values() {
    let spec = "list: [], map: {}, big: 9007199254740993, half: 0.5, text: 'é', mixed: [1, {a: \
                [[]]}, false]";
    assert_eq!(
        run_lua_body("return o.spec", &format!("spec: {{{spec}}}")),
        Ok(parse_flow_map(spec))
    );
    assert_eq!(
        run_lua_body("return {made = {}, n = 4 / 2}", ""),
        Ok(json!({"n": 2}))
    );
    assert_eq!(
        run_lua_body("return require('kube').resourceAdd('500m', 2, nil)", ""),
        Ok(json!("2500m"))
    );
    assert_eq!(
        run_lua_body("return require('kube').getResourceQuantity('1Ki')", ""),
        Ok(json!(1024))
    );
}

#[test]
fn sandbox_enforces_limits_and_removes_unsafe_globals() {
    for (body, expected) in [
        (
            "while true do pcall(function() while true do end end) end",
            "timed out after 1s",
        ),
        (
            "local s = 'a' for i = 1, 12 do s = s .. s end return s:find('.-.-.-.-.-b')",
            "timed out after 1s",
        ),
        ("local t = {} t.t = t return t", "is cyclic"),
        ("return function() end", "JSON cannot represent"),
        ("return 0 / 0", "not finite"),
        (
            "return o.spec.missing",
            "line 1: attempt to index field 'spec'",
        ),
        ("return require('io')", "only the kube module"),
    ] {
        let message = run_lua_body(body, "").unwrap_err();
        assert!(
            message.starts_with("ReflectStatus of ResourceInterpreterCustomization widgets: "),
            "{message}"
        );
        assert!(message.contains(expected), "{body}: {message}");
    }
    // Under CPU load the timeout can occur before the memory limit is reached.
    let message = run_lua_body("local s = 'a' while true do s = s .. s end", "").unwrap_err();
    assert!(
        message.contains("memory limit of 64 MiB") || message.contains("timed out after 1s"),
        "{message}"
    );
    let unsafe_globals = "io or os.execute or os.getenv or load or loadstring or dofile or debug \
                          or package or getfenv or getmetatable or coroutine or collectgarbage or \
                          string.rep or ('').dump";
    assert_eq!(
        run_lua_body(&format!("return {unsafe_globals}"), ""),
        Ok(Value::Null)
    );
}

#[test]
fn timeouts_in_one_namespace_do_not_disable_hook_for_another() {
    let script = "function ReflectStatus(o) while o.spec do end return 1 end";
    let registry = build_registry(&[("statusReflection", script)]);
    let reflect_status = |namespace: &str, fields| {
        let mut object = build_object(WIDGET, fields);
        object["metadata"]["namespace"] = namespace.into();
        registry.reflect_status(&object)
    };
    // An interruption is not a timeout.
    for _ in 0..3 {
        let quota = std::time::Duration::from_millis(5);
        crate::api::budget::run_with_quota(quota, || reflect_status("tenant", "spec: {}"))
            .unwrap_err();
    }
    assert_eq!(reflect_status("tenant", ""), Ok(json!(1)));
    for _ in 0..3 {
        reflect_status("tenant", "spec: {}").unwrap_err();
    }
    reflect_status("tenant", "").unwrap_err();
    assert_eq!(reflect_status("shop", ""), Ok(json!(1)));
}

#[test]
fn unbounded_recursion_fails_within_default_thread_stack() {
    for body in [
        "local function f() local _, e = pcall(f) error(e, 0) end f()",
        "local function f() table.sort({1, 2}, f) end f()",
        "local function f() return 1 + f() end f()",
    ] {
        let message = run_lua_body(body, "").unwrap_err();
        assert!(message.contains("stack overflow"), "{body}: {message}");
    }
}

#[test]
fn script_state_resets_between_calls() {
    let script = "function ReflectStatus() calls = (calls or 0) + 1 string.calls = (string.calls \
                  or 0) + 1 return calls + string.calls end";
    let registry = build_registry(&[("statusReflection", script)]);
    assert_eq!(
        [(); 2].map(|()| registry.reflect_status(&build_object(WIDGET, "")).unwrap()),
        [2, 2]
    );
}

#[test]
fn hook_fails_on_invalid_result() {
    let registry = build_registry(&[
        (
            "replicaResource",
            "function GetReplicas(o) return o.spec.size end",
        ),
        (
            "retention",
            "function Retain(o) o.metadata.namespace = 'bank' return o end",
        ),
        (
            "healthInterpretation",
            "function InterpretHealth() return 'yes' end",
        ),
    ]);
    let build_widget = |size: &str| build_object(WIDGET, &format!("spec: {{size: {size}}}"));
    assert!(
        registry
            .get_workload(&build_widget("-1"))
            .unwrap_err()
            .to_string()
            .ends_with("a non-negative integer replica count")
    );
    assert_eq!(
        registry.revise_replicas(build_widget("4"), 2),
        Err(InterpreterError::MissingReviseHook("Widget".into()))
    );
    assert!(
        registry
            .retain_fields(build_widget("1"), &build_widget("1"))
            .unwrap_err()
            .to_string()
            .contains("the same apiVersion")
    );
    let observed = registry.observe_status(&build_widget("1"));
    assert!(
        observed.health == ResourceHealth::Unknown
            && observed.health_error.unwrap().contains("true or false")
    );
}

#[test]
fn hook_error_redacts_secret_values() {
    let mut registry = InterpreterRegistry::default();
    registry
        .insert_customization(&build_customization(
            "s",
            "v1/Secret",
            &[("retention", "function Retain(o) error(o.data.key) end")],
        ))
        .unwrap();
    let secret = build_object("v1/Secret", "data: {key: hunter2}");
    let message = registry
        .retain_fields(secret.clone(), &secret)
        .unwrap_err()
        .to_string();
    assert!(
        message.contains("could contain Secret values") && !message.contains("hunter2"),
        "{message}"
    );
}

#[test]
fn validation_reports_invalid_and_duplicate_hooks() {
    let health_hook = (
        "healthInterpretation",
        "function InterpretHealth() return true end",
    );
    for (scripts, expected) in [
        (
            ("retention", "function Retain( end"),
            "spec.customizations.retention.luaScript: line 1:",
        ),
        (
            ("retention", "function retain() end"),
            "does not define the function Retain",
        ),
        (
            ("componentResource", ""),
            "does not define the function GetComponents",
        ),
        (
            health_hook,
            "healthInterpretation: is also defined by ResourceInterpreterCustomization widgets; \
             the hook in other is used",
        ),
    ] {
        let message = build_registry(&[health_hook])
            .insert_customization(&build_customization("other", WIDGET, &[scripts]))
            .unwrap_err()
            .to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn pattern_matcher_equals_native_lua_matcher() {
    const PATTERN_FRAGMENTS: [&str; 22] = [
        "a", "b", "1", ".", "%a", "%d", "%W", "[ab]", "[^a]", "[a-c%d]", "*", "+", "-", "?", "(",
        ")", "()", "^", "$", "%b()", "%f[%a]", "%1",
    ];
    let body = "local all = {} for i, case in ipairs(o.cases) do local found = \
                {pcall(string.find, case[1], case[2])} all[i] = found[1] and table.concat(found, \
                ',', 2) or 'error' end return all";
    let mut random = fastrand::Rng::with_seed(8);
    let native_lua = mlua::Lua::new();
    // Each batch is small, so that it cannot time out.
    for _ in 0..40 {
        let mut generate_text = |fragments: &[&str], length_limit| {
            (0..random.usize(..length_limit))
                .map(|_| fragments[random.usize(..fragments.len())])
                .collect()
        };
        let cases: Vec<[String; 2]> = (0..50)
            .map(|_| {
                [
                    generate_text(&["a", "b", "1", "(", ")", " "], 8),
                    generate_text(&PATTERN_FRAGMENTS, 6),
                ]
            })
            .collect();
        let actual_results = run_lua_body(body, &format!("cases: {}", json!(cases))).unwrap();
        let input = native_lua
            .create_table_from([("cases", cases.clone())])
            .unwrap();
        let native_results: Vec<String> = native_lua
            .load(format!("local o = ... {body}"))
            .call(input)
            .unwrap();
        // The two matchers can detect a malformed pattern at different offsets.
        for (index, expected) in native_results
            .iter()
            .enumerate()
            .filter(|(_, expected)| *expected != "error")
        {
            assert_eq!(actual_results[index], **expected, "{:?}", cases[index]);
        }
    }
}

#[test]
fn table_iteration_uses_insertion_order() {
    let traversals = [
        "for key in pairs(t) do keys[#keys + 1] = key end",
        "for key in next, t do keys[#keys + 1] = key end",
        "for key in pairs(t) do keys[#keys + 1] = key t[key] = nil end",
        "for key in next, t do keys[#keys + 1] = key t[key] = nil end",
        "while next(t) do keys[#keys + 1] = next(t) t[next(t)] = nil end",
    ];
    for (setup, expected) in [
        (
            "local t = {} t.Created = 1 t.Succeeded = 1 t.Created = 2 t.Failed = false",
            "Created Succeeded Failed",
        ),
        (
            "local t = {z = 1, ['y-1'] = {b = 1}; x = 1 == 1, 'item'} t.a = 1",
            "1 z y-1 x a",
        ),
        (
            "local t = {} t.b = 1 t[30] = 1 t[2] = 1 t[0] = 1 table.insert(t, 1, 1) t[3] = nil",
            "1 2 30 b 0",
        ),
        (
            "local t = {b = 1, a = 1, c = 1} t.b = nil t.a = nil t.b = 1",
            "b c",
        ),
        ("local t = o.spec t.c = 1 t.a = 1", "m n c a"),
        (
            "local t = {b = 1, c = 1} for _ in next, t do end t.a = 1",
            "b c a",
        ),
    ] {
        for traversal in traversals {
            let body =
                format!("{setup} local keys = {{}} {traversal} return table.concat(keys, ' ')");
            assert_eq!(
                run_lua_body(&body, "spec: {'n': 1, m: 1}"),
                Ok(json!(expected)),
                "{body}"
            );
        }
    }
}

#[test]
fn wrap_constructors_preserves_strings_calls_and_line_numbers() {
    let body = r#"local function identity(t) return t end -- {
        --[==[ } ]] ' ]==] return identity
        {"{\"}", '\\', [[{]], [=[]]}]=], #{1, 2}, (function() local a, b = 1, 2 return {a, b} end)(), unpack{3, 4}}"#;
    assert_eq!(
        run_lua_body(body, ""),
        Ok(json!(["{\"}", "\\", "{", "]]}", 2, [1, 2], 3, 4]))
    );
    assert_eq!(
        run_lua_body("local t = {}\n(table.insert)(t, 1) return t", ""),
        Ok(json!([1]))
    );
    for (body, expected) in [
        (
            "local t = {\na = 1,\n}\nt[nil] = 1",
            "line 4: table index is nil",
        ),
        (
            "\nfor _ in pairs(o.spec) do end",
            "line 2: bad argument #1 to 'pairs' (table expected, got nil)",
        ),
    ] {
        let message = run_lua_body(body, "").unwrap_err();
        assert!(message.ends_with(expected), "{message}");
    }
}
