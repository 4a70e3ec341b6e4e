"""Edge lists as people and their programs save them."""

import gzip

import numpy as np
import pytest
from graph_cases import assert_same, save

EDGES = np.array([[0, 1, 2, 3, 1000, 4], [1, 2, 0, 4, 3, 4]])
WEIGHTS = np.array([0.5, 1, -2.25, 1e-3, 7, 0])


def rows(template):
    return "".join(
        template.format(s=s, t=t, w=w, i=i) for i, (s, t, w) in enumerate(zip(*EDGES, WEIGHTS, strict=True))
    )


CSV = rows("{s},{t}\n")
SAME = {
    "commas": CSV,
    "tabs": rows("{s}\t{t}\n"),
    "semicolons": rows("{s};{t}\n"),
    "spaces": rows("  {s:5}   {t} \n"),
    "comma and space": rows("{s}, {t}\n"),
    "no last line end": CSV.rstrip(),
    "CRLF": CSV.replace("\n", "\r\n"),
    "CR": CSV.replace("\n", "\r"),
    "BOM": "\ufeff" + CSV,
    "BOM and header": "\ufeffsource,target\n" + CSV,
    "any header": "user,friend\n" + CSV,
    "header that turns the ends": "target,source\n" + rows("{t},{s}\n"),
    "savetxt's header turns the ends": "# target source\n" + rows("{t} {s}\n"),
    "a comment in the words of arcs": "# tail head\n" + rows("{s} {t}\n"),
    "a row that was commented out": "# 2 1\n" + rows("{s} {t}\n"),
    "title": "Edges of 2024\n\nfrom;to\n" + rows("{s};{t}\n"),
    "quotes": '"src","dst"\n' + rows('"{s}","{t}"\n'),
    "blank rows": "\n \n" + rows("{s},{t}\n\n,\n"),
    "empty columns": rows(",{s},{t},,\n"),
    "SNAP": "# Nodes: 6 Edges: 6\n# FromNodeId\tToNodeId\n" + rows("{s}\t{t}\n"),
    "KONECT": "% asym unweighted\n% 6 6 6\n" + rows("{s} {t}\n"),
    "comments after rows": rows("{s} {t}\t# row {i}, kept\n"),
    "NetworkX": rows("{s} {t} {{}}\n"),
    "savetxt": rows("{s:.18e} {t:.18e}\n"),
    "three decimals": rows("{s:.3f},{t:.3f}\n"),
    "pasted": f"```csv\n{CSV}```\n",
    "pandas": ",u,v\n" + rows("{i},{s},{t}\n"),
    "gzip": gzip.compress(CSV.encode()),
    "UTF-16": rows("{s}\t{t}\r\n").encode("utf-16"),
}


@pytest.fixture
def listed(scratch):
    def write(content):
        (scratch / "edges.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
        return scratch / "edges.txt"

    return write


@pytest.mark.parametrize("form", SAME)
def test_forms_that_mean_the_same(partition, listed, form):
    partition(listed(SAME[form])).check({"edge_index": EDGES})


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        (rows("{s} {t} {w}\n"), ()),
        ("# Edges\n# weight,src,dst\n#\n" + rows("{w},{s},{t}\n"), ()),
        ("# format: src dst\n" + rows("{s} {t} {w}\n"), ()),
        ("# u -> v\n" + rows("{s} {t} {w}\n"), ()),
        ("Weight,FromNodeId,ToNodeId\n" + rows("{w},{s},{t}\n"), ()),
        ("a;b;weight\n" + rows("{s};{t};{w}\n").replace(".", ","), ()),
        (rows("{t},n{i},{w},{s}\n"), ("--columns", "target,-,weight,source")),
    ],
)
def test_a_weight_is_kept(partition, listed, text, flags):
    partition(listed(text), *flags).check({"edge_index": EDGES, "edge_weight": WEIGHTS})


def test_named_columns_become_attributes_and_time(partition, listed):
    layout = partition(listed("src,dst,timestamp,edge_kind\n" + rows("{s},{t},-{i},{i}\n")))
    layout.check({"edge_index": EDGES, "edge_time": -np.arange(6), "edge_kind": np.arange(6)})


def test_a_pipe_and_lines_that_span_reads(partition):
    edges = np.random.default_rng(0).integers(300, size=(2, 40_000))
    text = "".join(f"{source},{target}\r\n" for source, target in edges.T)
    assert_same(partition("-", input=text).edges(), edges)


def test_a_line_of_sources_and_one_of_targets(partition, scratch):
    for count in 3, 2000, 60_000:
        edges = np.random.default_rng(0).integers(300, size=(2, count))
        np.savetxt(scratch / "edges.txt", edges, "%d")
        assert "--edge-shape 2xE" in partition.refusal(scratch / "edges.txt")
        assert_same(partition(scratch / "edges.txt", "--edge-shape", "2xE").edges(), edges)


def test_a_list_beside_arrays(partition, scratch):
    graph = {"a.x": np.ones((1001, 2)), "b.y": np.arange(9)}
    (save(graph, scratch / "mixed") / "a__to__b.edge_index.csv.gz").write_bytes(SAME["gzip"])
    partition(scratch / "mixed").check({**graph, "a__to__b.edge_index": EDGES})


REFUSED = {
    "has no rows": "# nothing\n\n",
    "has one column": "1\n2\n",
    "line 7: -1 is negative": CSV + "-1,2\n",
    "line 7: 2.5 is not a node id": CSV + "1,2.5\n",
    "line 7: 'n/a' is not a number": CSV + "1,n/a\n",
    "line 7 has an empty field": CSV + ",3\n",
    "line 7 has 1 field, but line 1 has 2": CSV + "5\n",
    "line 2 has 2 fields, but the header has 3": "a,b,c\n" + CSV,
    "the id 3000000000 is past METIS's 32-bit": CSV + "1,3000000000\n",
    "line 7: 99999999999999999999 is not a node id": CSV + "1,99999999999999999999\n",
    "ids are whole numbers": "ann,bob\n" * 30,
    "line 5: 1.000 is ambiguous": rows("{s:,};{t}\n").replace(",", "."),
    "line 1: '#N/A' is not a number": "#N/A,1\n" + CSV,
    "'1,000' is ambiguous": rows("{s:,};{t}\n"),
    "ambiguous: nothing says which of its 3 columns": rows("{i} {s} {t}\n"),
    "the header that pandas makes up": ",0,1\n" + rows("{i},{s},{t}\n"),
    "line 1 ends in a Python dict": rows("{s} {t} {{'weight': {w}}}\n"),
    "a Matrix Market file": "%%MatrixMarket matrix coordinate pattern general\n6 6 1\n1 2\n",
    "'cites' is not a number; to leave a column out": "src,dst,kind\n" + rows("{s},{t},cites\n"),
    "gives w a second time": "src,dst,w,w\n" + rows("{s},{t},1,2\n"),
    "the gzip data is cut short": SAME["gzip"][:-9],
    "not a text file": b"1,2\n\0\1\2",
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_or_ambiguous_list_says_why(partition, listed, message):
    assert message in partition.refusal(listed(REFUSED[message]))


def test_columns_must_fit_the_list(partition, listed):
    path = listed(CSV)
    assert "has 2 columns, but --columns names 3" in partition.refusal(
        path, "--columns", "src,dst,w", status=2
    )
    assert "one source and one target" in partition.refusal(path, "--columns", "source,weight", status=2)
