"""ONNX files, judged node by node and whole."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.runs.programs import wrong_ops


def save_net(folder):
    rng = np.random.default_rng(0)
    weights = {"w": (6, 3, 3, 3), "b": (6,), "head": (6, 300)}
    graph = helper.make_graph(
        [
            helper.make_node("Conv", ["image", "w", "b"], ["c"], "stem", strides=[4, 4]),
            helper.make_node("Relu", ["c"], ["r"]),
            helper.make_node("ReduceMean", ["r"], ["m"], axes=[2, 3], keepdims=0),
            helper.make_node("MatMul", ["m", "head"], ["logits"]),
            helper.make_node("Softmax", ["logits"], ["y"]),
        ],
        "net",
        [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["batch", 3, "h", "w"])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["batch", 300])],
        [
            numpy_helper.from_array(rng.standard_normal(shape, "float32") / 4, name)
            for name, shape in weights.items()
        ],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)
    onnx.save(model, folder / "net.onnx", save_as_external_data=True, location="net.data")


def test_an_onnx_file_is_judged_node_by_node_and_whole_on_both_runtimes(kcert):
    save_net(kcert.folder)
    result = kcert(
        "run",
        "--device=cpu",
        "--model=net.onnx",
        "--stack=onnxruntime",
        "--stack=openvino:accuracy",
        "--no-audit",
        "--json",
    )
    assert result.status == 0, result.predicate["models"]
    assert [(m["runtime"], m["judged"]) for m in result.predicate["models"]] == [
        ("onnxruntime", 6),
        ("openvino:accuracy", 6),
    ]
    (kcert.folder / "net.onnx").write_text("not a model")
    assert kcert("run", "--device=cpu", "--model=net.onnx").is_refusal("net.onnx", "no ONNX model")


NORM = """<ir_version: 10, opset_import: ["" : 18]>
norm (float[2, 3, 4, 16] x) => (float[2, 3, 8, 8] y) <float two = {2}, float[4] scales = {1, 1, 2, 0.5}> {
    squares = Pow (x, two)
    mean = ReduceMean (squares)
    size = Sqrt (mean)
    unit = Div (x, size)
    y = Resize (unit, , scales)
}"""


def test_an_onnx_graphs_exponents_and_scales_do_not_round(kcert):
    onnx.save(onnx.parser.parse_model(NORM), kcert.folder / "norm.onnx")
    result = kcert("run", "--device=cpu", "--model=norm.onnx", "--no-audit", "--json")
    assert (result.status, result.predicate["models"][0]["judged"]) == (0, 6)


def test_a_wrong_fusion_is_laid_to_the_optimised_graph_alone(kcert):
    save_net(kcert.folder)
    kcert.write(
        "site/sitecustomize.py",
        """
        import onnx, onnxruntime
        session = onnxruntime.InferenceSession

        def fusing(data, *args, **options):
            model = onnx.load_from_string(data)
            for node in model.graph.node[1:]:
                node.op_type = node.op_type.replace("Relu", "LeakyRelu")
            return session(model.SerializeToString(), *args, **options)

        onnxruntime.InferenceSession = fusing
        """,
    )
    result = kcert("run", "--device=cpu", "--model=net.onnx", "--no-audit", "--json", PYTHONPATH="site")
    assert (result.status, set(wrong_ops(result))) == (1, {"onnx.optimised"})
