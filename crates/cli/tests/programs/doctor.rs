//! `bnxt-re doctor`, with the adapter or the machine in each state that it explains.

use std::fs;
use std::os::unix::fs::symlink;

use bnxt_re::abi::libibverbs::PRIVATE_ABIS;
use serde_json::{Value, json};

use bnxt_re_harness::{Provider, Running, Sandbox, Setup};

const DOCTOR: &str = "./bnxt-re doctor --json";

/// Runs `script` under `bnxt-re run`. Gives its exit status and the JSON that it prints.
pub fn report(sandbox: &Sandbox, setup: Setup, script: &str) -> (i32, Value) {
    let outcome = Running::start(sandbox.command(setup, "-- sh -c").arg(script)).finish();
    let json: Value = serde_json::from_str(&outcome.output).unwrap_or_else(|_| panic!("{outcome}"));
    assert_eq!(json["format_version"], 1);
    (outcome.status.code().unwrap(), json)
}

fn doctor(sandbox: &Sandbox, prefix: &str) -> (i32, Value) {
    report(sandbox, Setup::DEFAULT, &format!("{prefix} {DOCTOR}"))
}

fn doctor_with(controls: &str) -> (i32, Value) {
    doctor(&Sandbox::new(), &format!("BNXT_RE_TEST_CONTROLS={controls}"))
}

/// Each as `severity code`, less the one that depends on the test's own memlock limit.
fn findings(of: &Value) -> Vec<String> {
    let all = of["findings"].as_array().unwrap().iter();
    all.filter(|finding| finding["code"] != "low-memlock")
        .map(|finding| format!("{} {}", text(&finding["severity"]), text(&finding["code"])))
        .collect()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

#[test]
fn a_healthy_adapter_is_described_with_the_provider_that_is_picked() {
    let sandbox = Sandbox::new();
    for setup in Setup::matrix() {
        let (status, json) = report(&sandbox, setup, DOCTOR);
        let adapter = &json["adapters"][0];
        let (chip, abi) = setup.chip.split_once("-vendor-").unwrap_or((setup.chip, "1"));
        let mode = if chip == "p7" { "variable" } else { "static" };
        assert_eq!((status, text(&json["verdict"])), (0, "ok"), "{json}");
        assert_eq!(adapter["chip"], chip.to_uppercase());
        assert_eq!((&*adapter["kernel_abi"].to_string(), text(&adapter["wqe_mode"])), (abi, mode));
        assert_eq!(adapter["limits"]["atomics"], setup.chip != "p4");
        assert_eq!(adapter["port"], json!({"active": true, "mtu": 4096}));
        assert_eq!((&adapter["gid"]["index"], &adapter["software"]), (&json!(0), &json!(true)));

        let (kind, file, notes) = match setup.provider.is_stock() {
            true => ("stock", "/libbnxt_re-rdmav", vec!["note not-opted-in"]),
            false => ("rust", "/libbnxt_re_rs.so", vec![]),
        };
        assert_eq!(adapter["provider"]["kind"], kind);
        assert!(text(&adapter["provider"]["file"]).contains(file), "{json}");
        assert_eq!(findings(adapter), notes);
        assert!(findings(&json).is_empty(), "{json}");
    }
}

#[test]
fn each_fault_of_the_adapter_is_named_once_with_its_remedy() {
    let cases = [
        ("refuse_open=2", 1, "error no-device-node", "--device /dev/infiniband"),
        ("refuse_open=13", 1, "error no-permission", "chmod a+rw /dev/infiniband/uverbs0"),
        ("refuse_open=5", 1, "error kernel-error", "dmesg"),
        ("driver_abi=2", 1, "error unknown-kernel-abi", "newer bnxt-re"),
        ("port_up=0", 1, "error port-down", "ip link set"),
        ("link_local_gid", 0, "warning link-local-gid", "ip address add"),
    ];
    for (controls, wanted, finding, remedy) in cases {
        let (status, json) = doctor_with(controls);
        let adapter = &json["adapters"][0];
        assert_eq!((status, findings(adapter)), (wanted, vec![finding.into()]), "{json}");
        assert!(text(&adapter["findings"][0]["remedy"]).contains(remedy), "{json}");
    }
}

#[test]
fn stock_from_before_p7_is_warned_of() {
    let sandbox = Sandbox::new();
    let (_, json) = doctor(&sandbox, "");
    let system = text(&json["libibverbs"]["file"]);
    // The release is told by the file's name alone, so a renamed copy stands for it.
    for (release, finding) in [(49, "warning old-stock"), (50, "note not-opted-in")] {
        let copy = format!("libibverbs.so.1.14.{release}.0");
        let prefix = format!(
            "cp {system} {copy}; ln -sf {copy} libibverbs.so.1
            LD_LIBRARY_PATH=$PWD RDMAV_DRIVERS=bnxt_re"
        );
        assert_eq!(findings(&doctor(&sandbox, &prefix).1["adapters"][0]), [finding]);
    }
}

#[test]
fn the_provider_is_known_even_if_the_device_cannot_be_opened() {
    let provider = |controls| doctor_with(controls).1["adapters"][0]["provider"].take();
    assert_eq!(provider("refuse_open=13")["kind"], "rust");
    assert_eq!(provider("driver_abi=2"), Value::Null);
}

#[test]
fn no_adapter_has_a_status_of_its_own_but_a_wrong_name_fails() {
    let (status, json) = doctor_with("remove_device");
    assert_eq!((status, text(&json["verdict"])), (3, "no-adapter"));
    assert_eq!(json["findings"][0]["severity"], "error");

    let (status, json) = report(&Sandbox::new(), Setup::DEFAULT, &format!("{DOCTOR} mlx5_0"));
    assert_eq!((status, text(&json["findings"][0]["remedy"])), (1, "name one of bnxt_re0"));
}

#[test]
fn a_low_memlock_limit_is_named_even_for_the_root_of_a_container() {
    for prefix in ["ulimit -l 64;", "ulimit -l 64; unshare -r env BNXT_RE_DIR=$PWD/inner"] {
        let (_, json) = doctor(&Sandbox::new(), prefix);
        assert_eq!(json["machine"]["memlock_bytes"], 64 * 1024);
        assert_eq!(json["findings"][0]["code"], "low-memlock");
    }
}

#[test]
fn an_unknown_broken_or_unloadable_libibverbs_is_named() {
    let sandbox = Sandbox::new();
    sandbox.import_c_library("future_ibverbs");
    let library = sandbox.path("libibverbs.so.1");
    symlink("libfuture_ibverbs.so", &library).unwrap();

    let (status, json) = doctor(&sandbox, "LD_LIBRARY_PATH=$PWD");
    assert_eq!((status, findings(&json)), (1, vec!["warning unknown-libibverbs".into()]));
    assert!(json["findings"].to_string().contains("private ABI"), "{json}");
    assert_eq!(findings(&json["adapters"][0]), ["error no-provider"]);

    let (status, json) = doctor(&sandbox, "LD_LIBRARY_PATH=$PWD CRASH=1");
    assert_eq!((status, findings(&json)), (1, vec!["error broken-libibverbs".into()]));

    fs::remove_file(&library).unwrap();
    symlink("/dev/null", &library).unwrap();
    let (status, json) = doctor(&sandbox, "LD_LIBRARY_PATH=$PWD");
    assert_eq!((status, findings(&json)), (0, vec!["warning no-libibverbs".into()]));
}

/// The steps of docs/install.md, on a copy of the configuration in a mount namespace.
#[test]
fn opting_in_for_one_program_or_the_system_and_going_back_each_change_the_pick() {
    let sandbox = Sandbox::new();
    for abi in PRIVATE_ABIS {
        let link = sandbox.path(&format!("libbnxt_re_rs-rdmav{abi}.so"));
        symlink("libbnxt_re_rs.so", link).unwrap();
    }
    let adapter_after = |step: &str| {
        let script = format!(
            "mkdir -p etc; echo driver bnxt_re > etc/bnxt_re.driver
            unshare -rm sh -ec 'mount --bind etc /etc/libibverbs.d
                unset RDMAV_DRIVERS; export BNXT_RE_DIR=$PWD/inner; {step}; {DOCTOR}'"
        );
        report(&sandbox, Provider::Ours.on("p5"), &script).1["adapters"][0].take()
    };
    let opt_in = "echo driver $PWD/libbnxt_re_rs >> /etc/libibverbs.d/bnxt_re.driver";
    let go_back = "sed -i /libbnxt_re_rs/d /etc/libibverbs.d/bnxt_re.driver";
    for (step, kind) in [
        ("export RDMAV_DRIVERS=$PWD/libbnxt_re_rs", "rust"),
        (opt_in, "rust"),
        (&format!("{opt_in}; export RDMAV_DRIVERS=bnxt_re"), "stock"),
        (&format!("{opt_in}; {go_back}"), "stock"),
    ] {
        assert_eq!(adapter_after(step)["provider"]["kind"], kind, "{step}");
    }
    let hint = format!("set RDMAV_DRIVERS={}", sandbox.path("libbnxt_re_rs").display());
    assert_eq!(adapter_after("true")["findings"][0]["remedy"], hint);
}

#[test]
fn the_text_has_the_facts_the_remedy_and_the_verdict() {
    let line = "env BNXT_RE_TEST_CONTROLS=port_up=0 ./bnxt-re doctor";
    let outcome = Sandbox::new().start(Setup::DEFAULT, line).finish();
    for words in ["P7", "down, MTU 4096", "rust: ", "error[port-down]", "-> run `ip link set"] {
        assert!(outcome.output.contains(words), "{words}: {outcome}");
    }
    assert!(outcome.output.ends_with("No adapter is ready.\n"), "{outcome}");
}

#[test]
fn an_adapter_that_refuses_a_pd_a_cq_or_a_qp_is_not_ready() {
    let sandbox = Sandbox::new();
    let mut problems = String::new();
    for step in 1.. {
        let (status, json) = doctor(&sandbox, &format!("BNXT_RE_TEST_CONTROLS=fail_step={step}"));
        if findings(&json["adapters"][0]) == ["error no-queues"] {
            assert_eq!(status, 1);
            problems += text(&json["adapters"][0]["findings"][0]["problem"]);
        }
        if ["alloc_pd", "create_cq", "create_qp"].iter().all(|verb| problems.contains(verb)) {
            return;
        }
        assert!(step < 40, "{problems}");
    }
}

/// A copy of stock stands for Broadcom's library, which is told by the release in its file.
#[test]
fn a_library_that_does_not_go_with_the_driver_is_explained() {
    let sandbox = Sandbox::new();
    let stock = Provider::Stock.on("p5");
    let (_, json) = report(&sandbox, stock, DOCTOR);
    assert_eq!(json["adapters"][0]["driver"], json!({"kind": "linux", "release": null}));
    let file = text(&json["adapters"][0]["provider"]["file"]);
    let broadcoms = format!(
        r"cp {file} .; printf '\0%s\0' 232.0.164.5 >>$(basename {file}); RDMAV_DRIVERS=$PWD/libbnxt_re"
    );
    let abi_8 = "BNXT_RE_TEST_CONTROLS=driver_abi=8";
    for (prefix, severity, words) in [
        (
            broadcoms.clone(),
            "warning",
            ["Linux's bnxt_re (ABI 1)", "Broadcom's library 232.0.164.5"],
        ),
        (format!("{broadcoms} {abi_8}"), "error", ["(ABI 8)", "Broadcom's library 232.0.164.5"]),
        (abi_8.to_owned(), "error", ["Broadcom's bnxt_re", "rdma-core's provider"]),
    ] {
        let (_, json) = report(&sandbox, stock, &format!("{prefix} {DOCTOR}"));
        let finding = json["adapters"][0]["findings"].as_array().unwrap().last().unwrap();
        assert_eq!(
            (text(&finding["code"]), text(&finding["severity"])),
            ("library-mismatch", severity)
        );
        assert!(words.iter().all(|it| text(&finding["problem"]).contains(it)), "{finding}");
    }
}

#[test]
fn once_ours_is_opted_in_nothing_warns_of_broadcoms_abi() {
    let sandbox = Sandbox::new();
    for (setup, release) in [
        (Provider::Ours.on("p7-vendor-6"), "230.0.132.0"),
        (Provider::Ours.on("p7-vendor-7"), "233.2.77.9"),
        (Provider::OursOn65.on("p7-vendor-8"), "233.2.77.9"),
    ] {
        let (_, json) = report(&sandbox, setup, DOCTOR);
        assert_eq!(json["adapters"][0]["driver"], json!({"kind": "broadcom", "release": release}));
        assert_eq!(json["adapters"][0]["provider"]["kind"], "rust");
        assert!(!json["libibverbs"]["messages"].to_string().contains("ABI"), "{json}");
    }
}

/// The steps of docs/install.md for an image that has libibverbs, and no provider.
#[test]
fn the_one_file_serves_a_container_image_under_either_driver() {
    let guide = include_str!("../../../../docs/install.md");
    let links = guide.split_once("RUN ").unwrap().1.split_once("\n    ENV").unwrap().0;
    assert!(links.contains(&PRIVATE_ABIS.map(|abi| abi.to_string()).join(" ")), "{links}");
    for (chip, other) in [("p7", "ibverbs-providers"), ("p7-vendor-8", "Broadcom's driver")] {
        let sandbox = Sandbox::new();
        let adapter_with = |step: &str| {
            let script = format!(
                "unshare -rm sh -ec 'for it in /opt /etc/libibverbs.d; do mount -t tmpfs x $it; done
                unset RDMAV_DRIVERS; export BNXT_RE_DIR=$PWD/inner; {step}; {DOCTOR}'"
            );
            report(&sandbox, Provider::Ours.on(chip), &script).1["adapters"][0].take()
        };
        let bare = adapter_with("true");
        assert!(text(&bare["findings"][0]["remedy"]).contains(other), "{bare}");
        let served = adapter_with(&format!(
            "mkdir /opt/bnxt-re; cp libbnxt_re_rs.so /opt/bnxt-re; {links}
            export RDMAV_DRIVERS=/opt/bnxt-re/libbnxt_re_rs"
        ));
        assert_eq!(served["provider"]["file"], "/opt/bnxt-re/libbnxt_re_rs.so");
        assert!(findings(&served).is_empty(), "{served}");
    }
}

#[test]
fn every_field_of_format_1_is_there_with_its_type() {
    // `@` is the first adapter. The types are string, number, boolean, array and 0 for null.
    const OF_BOTH: &str = "verdict:s machine/version:s machine/kernel:s machine/architecture:s
        machine/memlock_bytes:n findings/0/severity:s findings/0/code:s findings/0/problem:s
        findings/0/remedy:s @name:s @software:b @node:s @pci_device:s @firmware:s @kernel_abi:n
        @chip:s @wqe_mode:s @limits/queue_depth:n @limits/sges:n @limits/inline_bytes:n
        @limits/cq_depth:n @limits/srq_depth:n @limits/srq_sges:n @limits/reads_in_flight:n
        @limits/atomics:b @port/active:b @port/mtu:n @gid/index:n @gid/address:s @gid/interface:s
        @findings:a";
    let sandbox = Sandbox::new();
    for (command, own) in [
        ("doctor", "libibverbs/file:s libibverbs/messages:a @provider/kind:s @provider/file:s"),
        ("selftest", "@checks/0/name:s @checks/0/outcome:s @checks/0/reason:0"),
    ] {
        let script = format!("ulimit -l 2048; ./bnxt-re {command} --json");
        let (_, json) = report(&sandbox, Setup::DEFAULT, &script);
        for field in [OF_BOTH, own].into_iter().flat_map(str::split_whitespace) {
            let (path, kind) = field.split_once(':').unwrap();
            let found = match json.pointer(&format!("/{}", path.replace('@', "adapters/0/"))) {
                Some(Value::String(_)) => "s",
                Some(Value::Number(_)) => "n",
                Some(Value::Bool(_)) => "b",
                Some(Value::Array(_)) => "a",
                Some(Value::Null) => "0",
                Some(Value::Object(_)) | None => "neither",
            };
            assert_eq!(found, kind, "{command}: {path} in {json}");
        }
    }
}
