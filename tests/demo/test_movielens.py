import gzip

import numpy as np
import pytest

import rowbank as rb
from rowbank.demo.movielens import HISTORY, read_movielens

MOVIES = """movieId,title,genres
1,"First, The (1990)",Drama|Action|War|Comedy
2,Café (1991),Comedy
3,"A ""Third""; or, More (1992)",(no genres listed)
4,Fourth (1993),Action|War
5,Fifth (1994),Drama
"""
RATINGS = """userId,movieId,rating,timestamp
7,1,4.0,50
7,2,3.5,40
7,3,5.0,30
7,4,0.5,20
7,5,4.5,10
9,1,1.0,10
9,3,2.0,20
9,2,4.0,20
9,4,4.0,30
9,5,3.0,40
"""
MOVIES_DAT = """1::First, The (1990)::Drama|Action|War|Comedy
2::Café: Open (1991)::Comedy
3::"Third" Time (1992)::(no genres listed)
4::Fourth (1993)::Action|War
5::Fifth (1994)::Drama
"""
ITEMS = "".join(
    f"{movie}|{title}|01-Jan-1990||http://example.org/a?b,c|"
    + "|".join(str(int(genre in genres)) for genre in range(19))
    + "\n"
    for movie, title, genres in [
        (1, "First, The (1990)", {1, 5, 8, 17}),
        (2, "Café: Open, at 9, daily (1991)", {5}),
        (3, "unknown", {0}),
        (4, "Fourth (1993)", {1, 17}),
        (5, "Fifth (1994)", {8}),
    ]
)
HEADER, *LINES = RATINGS.splitlines(keepends=True)


def read(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_movielens(folder)


def both(ratings=RATINGS, movies=MOVIES):
    return {"ratings.csv": ratings, "movies.csv": movies}


def bags(data, name):
    return [data.features[name].values(np.array([n])).tolist() for n in range(len(data.labels))]


SAVED_AS = {
    "plain": both(),
    "mark and crlf": both(
        *(text.replace("\n", "\r\n").encode("utf-8-sig") for text in (RATINGS, MOVIES))
    ),
    "tabs": both(*(text.replace(",", "\t") for text in (RATINGS, MOVIES))),
    "decimal commas": both(
        RATINGS.replace(",", ";").replace(".", ","), MOVIES.replace(",", ";").encode("cp1252")
    ),
    "trailing empty columns": both(RATINGS.replace("\n", ",,\n"), MOVIES.replace("\n", ",,\n")),
    "rows reversed": both(HEADER + "".join(LINES[::-1])),
    "columns renamed and reordered": both(
        "Timestamp,RATING,Movie ID,user_id\n"
        + "".join(",".join(line.strip().split(",")[::-1]) + "\n" for line in LINES)
    ),
    "line break in a title": both(movies=MOVIES.replace("First, The", "First,\nThe")),
    "gzip": {"Ratings.CSV.gz": gzip.compress(RATINGS.encode()), "movie.csv": MOVIES},
    "dat": {
        "ratings.dat": "".join(LINES).replace(",", "::"),
        "movies.dat": MOVIES_DAT.encode("latin-1"),
    },
    "100K": {
        "u.data": "".join(LINES).replace(",", "\t"),
        "u.item": ITEMS.encode("latin-1"),
        "u.user": "7|24|M|technician|85711\n",
    },
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_every_form_gives_the_same_examples(tmp_path, form):
    data = read(tmp_path, SAVED_AS[form])

    assert bags(data, "user") == [[7]] * 5 + [[9]] * 5
    assert bags(data, "movie") == [[5], [4], [3], [2], [1], [1], [2], [3], [4], [5]]
    assert bags(data, "history")[3:8] == [[5, 4, 3], [5, 4, 3, 2], [], [1], [1, 2]]
    assert bags(data, "genres")[:5] == [[2], [0, 3], [], [1], [0, 1, 2, 3]]
    assert data.labels.tolist() == [1, 0, 1, 0, 1, 0, 1, 0, 1, 0]
    assert np.flatnonzero(data.held_out).tolist() == [4, 9]


def test_history_is_the_latest_earlier_movies_whatever_their_ratings(tmp_path):
    movies = "movieId,genres\n" + "".join(f"{n},Drama\n" for n in range(30))
    for shift in 0, 1:
        ratings = HEADER + "".join(f"1,{n},{3 + (n + shift) % 2},{n}\n" for n in range(30))
        data = read(tmp_path, both(ratings, movies))
        assert bags(data, "history") == [list(range(max(0, n - HISTORY), n)) for n in range(30)]
        assert np.flatnonzero(data.held_out).tolist() == list(range(24, 30))


REFUSED = [
    (both(RATINGS + "8,1,9,5\n"), "ratings.csv, line 12: rating is '9', not a number from 0.5"),
    (both(RATINGS + "8,1,nan,5\n"), "ratings.csv, line 12: rating is 'nan'"),
    (both(RATINGS + "8,1,4,5,60\n"), "ratings.csv, line 12: expected 4 columns, found 5"),
    (both(RATINGS + "8,1,4\n"), "ratings.csv, line 12: expected 4 columns, found 3"),
    (both(RATINGS + "8,1,4,1.26E+09\n"), "ratings.csv, line 12: timestamp is '1.26E"),
    (both(RATINGS + "8,1,4,01/02/2009\n"), "ratings.csv, line 12: timestamp is '01/02/2009'"),
    (both(RATINGS + "8,6,4,5\n"), "ratings.csv, line 12: movie 6 is not in movies.csv"),
    (both(RATINGS + "7,2,4,5\n"), "ratings.csv, line 12: user 7 already rated movie 2 on line 3"),
    (both(RATINGS.replace("rating", "x")), "ratings.csv, line 1: the header has no column rating"),
    (both(movies=MOVIES + "6,Sixth, The,War\n"), "movies.csv, line 7: expected 3 columns, found 4"),
    (both(movies=MOVIES + "5,Fifth,War\n"), "movies.csv, line 7: movie 5 is listed again"),
    ({"ratings.csv": RATINGS}, "has no movies.csv"),
    (both(RATINGS.encode("utf-16")), "ratings.csv: this is not UTF-8 text"),
    ({"u.data": "".join(LINES)}, "has no movies.csv, movies.dat or u.item"),
    ({"u.data": "".join(LINES), "u.item": ITEMS[:-2] + "2"}, "u.item, line 5: genre 18 is '2'"),
    ({}, "has no ratings.csv"),
    ({**both(), "ratings.dat": ""}, "has both ratings.csv and ratings.dat"),
]


@pytest.mark.parametrize(("files", "message"), REFUSED, ids=[m for _, m in REFUSED])
def test_an_unusable_folder_is_refused_with_its_cause(tmp_path, files, message):
    with pytest.raises(rb.Error, match=message):
        read(tmp_path, files)
