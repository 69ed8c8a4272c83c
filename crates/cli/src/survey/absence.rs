//! Why there is no adapter.

use super::finding::Finding;

/// `list` names the entries of a directory below `/sys`, if it exists.
pub fn explain(list: impl Fn(&str) -> Option<Vec<String>>) -> Finding {
    let is_pci_address = |entry: &String| entry.contains(':');
    let functions = list("bus/pci/drivers/bnxt_en").unwrap_or_default();
    if !functions.iter().any(is_pci_address) {
        Finding::error(
            "no-adapter",
            "there is no bnxt_re adapter, and no NIC is bound to the driver bnxt_en",
            "if `lspci -d 14e4:` lists one, run `modprobe bnxt_en`; \
             otherwise `bnxt-re run -- PROGRAM` gives a program a software adapter",
        )
    } else if list("module/bnxt_re").is_none() {
        Finding::error(
            "no-driver",
            "there is a Broadcom NIC, but the kernel module bnxt_re is not loaded",
            "run `modprobe bnxt_re`",
        )
    } else if list("class/infiniband_verbs").is_none() {
        Finding::error(
            "no-uverbs",
            "the kernel module ib_uverbs, through which programs reach RDMA, is not loaded",
            "run `modprobe ib_uverbs`",
        )
    } else {
        Finding::error(
            "no-roce",
            "the kernel module bnxt_re is loaded, but shows no device here",
            "see `dmesg | grep bnxt`, and enable RDMA in the NIC's firmware settings; \
             in a container, check `rdma system` and the device's network namespace",
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_missing_piece_is_named() {
        let pieces = ["bus/pci/drivers/bnxt_en", "module/bnxt_re", "class/infiniband_verbs"];
        let codes = ["no-adapter", "no-driver", "no-uverbs", "no-roce"];
        for (present, code) in codes.into_iter().enumerate() {
            let entries = || vec!["0000:41:00.0".to_owned()];
            let finding = explain(|path| pieces[..present].contains(&path).then(entries));
            assert_eq!(finding.code, code);
        }
    }

    #[test]
    fn a_driver_with_no_nic_bound_is_no_adapter() {
        assert_eq!(explain(|_| Some(vec!["bind".into()])).code, "no-adapter");
    }
}
