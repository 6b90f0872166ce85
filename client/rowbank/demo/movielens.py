"""Read a MovieLens folder: will this user give this movie four stars or more?

MovieLens is published by GroupLens Research at the University of Minnesota. See F. Maxwell Harper
and Joseph A. Konstan, "The MovieLens Datasets: History and Context", ACM TiiS 5(4), 2015.
"""

import functools
import re
import unicodedata
from array import array
from pathlib import Path

import numpy as np

import rowbank as rb
from rowbank.demo.dataset import Dataset, Ints, SparseColumn, TableShape, in_last_fifth
from rowbank.demo.delimited import Column, TableFile, whole_number

HISTORY = 20
_CREDIT = "MovieLens is by GroupLens Research, University of Minnesota (Harper and Konstan, 2015)"


def _liked(cell: str) -> bool:
    if re.fullmatch(r"[0-9]+([.,][0-9]+)?([eE][+-]?[0-9]+)?", cell):
        stars = float(cell.replace(",", "."))
        if 0.5 <= stars <= 5:
            return stars >= 4
    raise ValueError("not a number from 0.5 to 5")


def _genres(cell: str) -> set[str]:
    names = unicodedata.normalize("NFKC", cell).casefold().split("|")
    return {name.strip(" .") for name in names} - {"", "(no genres listed)"}


def _flag(genre: int, cell: str) -> set[str]:
    if cell not in ("0", "1"):
        raise ValueError("not 0 or 1")
    return {f"{genre:02}"} if cell == "1" and genre else set()  # Genre 0 is "unknown".


_MOVIE = Column("movieId", whole_number, aliases=("movie", "itemId", "item"))
_RATINGS = (
    Column("userId", whole_number, aliases=("user",)),
    _MOVIE,
    Column("rating", _liked),
    Column("timestamp", whole_number),
)
_MOVIES = (_MOVIE, Column("title", str, required=False), Column("genres", _genres, ("genre",)))
# MovieLens 100K has other names for its files, and a column for each genre.
_NAMES_100K = {"rating": "u.data", "movie": "u.item"}
_MOVIES_100K = (
    _MOVIE,
    *(Column(name, str) for name in ("title", "release date", "video release date", "URL")),
    *(Column(f"genre {genre}", functools.partial(_flag, genre)) for genre in range(19)),
)


def is_named(path: Path, kind: str) -> bool:
    """Whether `path` is a MovieLens file of `kind` ("rating" or "movie"), going by its name."""
    name = path.name.lower().removesuffix(".gz")
    return name == _NAMES_100K[kind] or bool(re.fullmatch(rf"{kind}s?\.(csv|tsv|txt|dat)", name))


def read_movielens(path: Path, max_rows: int | None = None) -> Dataset:
    """Read a folder, or the ratings file in one, holding out each user's last fifth.

    An example's history is the movies that its user rated just before it. Their ratings are not
    used, so no label reaches any feature.
    """
    folder = path if path.is_dir() else path.parent
    ratings = TableFile(_find(folder, "rating") if path.is_dir() else path, _RATINGS, max_rows)
    listed = _find(folder, "movie")
    movies = TableFile(listed, _MOVIES_100K if listed.name.lower().startswith("u.") else _MOVIES)

    cells = array("q")
    for number, values in ratings:
        cells.extend((number, *values))
    rows = np.frombuffer(cells, np.int64).reshape(-1, 5)
    # Movie ids break ties in time, because a file sorted by rating would leak labels otherwise.
    order = np.lexsort((rows[:, 2], rows[:, 4], rows[:, 1]))
    line, user, movie, liked, _ = (column[order] for column in rows.T)
    _refuse_repeats(ratings, line, user, movie)

    _, first, count = np.unique(user, return_index=True, return_counts=True)
    example = np.arange(len(user))
    position = example - np.repeat(first, count)
    remembered = np.minimum(position, HISTORY)
    return Dataset(
        description=f"MovieLens ratings in {folder}",
        tables=(
            TableShape("users", ("user",)),
            TableShape("movies", ("movie", "history"), pooling="mean"),
            TableShape("genres", ("genres",), pooling="mean"),
        ),
        features={
            "user": SparseColumn.one_hot(user),
            "movie": SparseColumn.one_hot(movie),
            "history": SparseColumn(movie, example - remembered, remembered),
            "genres": _genre_bags(movies, ratings, line, movie),
        },
        dense=np.zeros((len(user), 0), np.float32),
        labels=liked.astype(np.float32),
        held_out=in_last_fifth(position, np.repeat(count, count)),
        notes=(*ratings.notes, *movies.notes, _CREDIT),
    )


def _find(folder: Path, kind: str) -> Path:
    try:
        found = sorted(path for path in folder.iterdir() if is_named(path, kind))
    except OSError as error:
        raise rb.Error(f"{folder}: cannot list the folder: {error.strerror}") from error
    if not found:
        raise rb.Error(
            f"{folder} has no {kind}s.csv, {kind}s.dat or {_NAMES_100K[kind]}; "
            "give a MovieLens folder with ratings and movies, or a Criteo file"
        )
    if len(found) > 1:
        raise rb.Error(f"{folder} has both {found[0].name} and {found[1].name}; keep one")
    return found[0]


def _refuse_repeats(ratings: TableFile, line: Ints, user: Ints, movie: Ints) -> None:
    """A repeated rating could be both trained on and held out."""
    order = np.lexsort((line, movie, user))
    repeats = np.flatnonzero((np.diff(user[order]) == 0) & (np.diff(movie[order]) == 0))
    if len(repeats):
        first, again = order[repeats[0] : repeats[0] + 2]
        raise ratings.error(
            line[again],
            f"user {user[first]} already rated movie {movie[first]} on line {line[first]}",
        )


def _genre_bags(movies: TableFile, ratings: TableFile, line: Ints, movie: Ints) -> SparseColumn:
    genres: dict[int, set[str]] = {}
    for number, (movie_id, *cells) in movies:
        names = set().union(*(cell for cell in cells if isinstance(cell, set)))
        if genres.setdefault(movie_id, names) != names:
            raise movies.error(number, f"movie {movie_id} is listed again with other genres")

    unlisted = np.flatnonzero(~np.isin(movie, list(genres)))
    if len(unlisted):
        at = unlisted[line[unlisted].argmin()]
        raise ratings.error(line[at], f"movie {movie[at]} is not in {movies.path.name}")

    genre_ids = {name: n for n, name in enumerate(sorted(set().union(*genres.values())))}
    rated, bag_of = np.unique(movie, return_inverse=True)
    bags = [sorted(genre_ids[name] for name in genres[movie_id]) for movie_id in rated.tolist()]
    lengths = np.array([len(bag) for bag in bags], np.int64)
    ids = np.array([genre for bag in bags for genre in bag], np.int64)
    return SparseColumn(ids, (np.cumsum(lengths) - lengths)[bag_of], lengths[bag_of])
